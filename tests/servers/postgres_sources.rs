//! PostgreSQL sources that may be incomplete, that change during a run, or that have unusual settings.

mod allow_list;
mod cancel;
mod changes;
mod connecting;
mod locks;
mod support;
mod values;
