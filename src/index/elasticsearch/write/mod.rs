//! Document writes, their simulation, and the state index.

pub mod bulk;
mod simulate;
pub mod state;
