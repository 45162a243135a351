//! The terminal output of each command.

pub mod check;
pub mod explain;
pub mod history;
pub mod init;
pub mod layout;
pub mod summary;
