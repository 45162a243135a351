//! Index settings and failures that could cause a false verdict or overload a server.

mod adapter;
mod reads;
mod sizes;
mod writes;
