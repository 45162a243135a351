//! The write and verify stages. `repair`, `sync` and `rebuild` write through the `driver::WriteDriver`,
//! which passes each batch to a `repairer::Repairer`.

mod attempt;
pub mod bulk;
pub mod direct;
pub mod driver;
mod repairer;
mod uncommitted;
