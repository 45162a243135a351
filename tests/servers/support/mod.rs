pub mod couchbase;
pub mod environment;
pub mod keys;
pub mod proxy;
pub mod relay;
pub mod search;

pub use couchbase::CouchbaseFixture;
pub use environment::{TestEnvironment, create_product};
pub use proxy::{Proxy, Reply};

pub fn get_server_url(variable: &str) -> String {
    std::env::var(variable)
        .unwrap_or_else(|_| panic!("{variable} is not set; run these tests with scripts/test"))
}
