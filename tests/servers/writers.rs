//! The rules that `repair`, `sync` and `rebuild` share.

mod aliases;
mod exclusion;
mod late_writes;
mod redis;
mod removals;
