//! Connections to one server.
//!
//! Every setting is local to a transaction, and no prepared statement outlives one. Behind a
//! transaction pooler, session state would leak into the application's connections.

use std::fmt::Display;
use std::ops::Deref;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{join_all, join3};
use parking_lot::Mutex;
use tokio::net::lookup_host;
use tokio::task::AbortHandle;
use tokio_postgres::config::Host;
use tokio_postgres::error::SqlState;
use tokio_postgres::row::RowIndex;
use tokio_postgres::types::{FromSql, FromSqlOwned, ToSql, Type};
use tokio_postgres::{Client, Config, Row, SimpleQueryMessage, SimpleQueryRow};

use super::cancel::send_cancel_request;
use super::config::PostgresConfig;
use super::errors::{convert_error, create_connection_error};
use super::libpq::ConnectionConfig;
use crate::config::secret::Secret;
use crate::error::{Error, Result};
use crate::net::retry::retry_transient;

/// Not `repeatable read`, which takes its snapshot before it waits for a lock. A table that was
/// rewritten meanwhile, as by `alter` or `truncate`, would read as empty.
pub const BEGIN: &str = "begin isolation level read committed read only";
/// Without these keepalives, the server keeps a snapshot for two hours after the client's host disappears.
const KEEPALIVE_SETTINGS: &str = "set local tcp_keepalives_idle = 60; set local tcp_keepalives_interval = 10";
/// Includes the time that a pooler needs to forward the request. After the grace period of a shutdown, this must
/// still let the process exit within 10 seconds of the signal.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(2);

pub type DriverResult<T> = Result<T, tokio_postgres::Error>;
pub type Parameters<'a> = &'a [(&'a (dyn ToSql + Sync), Type)];
pub type Statement<'a> = (&'a str, Parameters<'a>);

pub struct Server {
    /// The job's key for this server's URL.
    pub key: &'static str,
    pub config: ConnectionConfig,
    pub timeout: Duration,
    /// Set if the first connection reached a primary. After a failover, or with a list of hosts or a load
    /// balancer, a later connection can reach a replica.
    pub must_be_primary: bool,
    /// The `set local` statements of each transaction.
    pub settings: String,
    idle: Mutex<Vec<Connection>>,
    cancellations: Mutex<Vec<JoinHandle<()>>>,
}

#[derive(Clone)]
struct Connection {
    client: Arc<Client>,
    /// Identifies the address that was connected to, for a cancel request.
    config: Arc<Config>,
    task: AbortHandle,
}

/// A connection in use. If it is dropped, its running statement is cancelled and it is closed.
pub struct Session<'a> {
    pub server: &'a Server,
    connection: Connection,
    /// Whether [`Self::query_all`] continues a transaction instead of beginning one.
    pub is_in_transaction: bool,
    needs_cancel: bool,
}

impl Server {
    pub fn new(key: &'static str, url: &Secret, source_config: &PostgresConfig) -> Result<Self> {
        Ok(Self {
            key,
            config: ConnectionConfig::new(key, url, source_config)?,
            timeout: source_config.timeout,
            must_be_primary: false,
            settings: String::new(),
            idle: Mutex::default(),
            cancellations: Mutex::default(),
        })
    }

    /// `begin` followed by the settings of each transaction.
    pub fn format_begin(&self, begin: &str) -> String {
        format!("{begin}; {KEEPALIVE_SETTINGS}; {}", self.settings)
    }

    pub async fn open_session(&self) -> Result<Session<'_>> {
        let idle = std::iter::from_fn(|| self.idle.lock().pop()).find(|idle| !idle.client.is_closed());
        let connection = match idle {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        Ok(Session { server: self, connection, is_in_transaction: false, needs_cancel: true })
    }

    /// Connects to the first host that accepts the connection and satisfies `target_session_attrs`.
    async fn connect(&self) -> Result<Connection> {
        let (mut unsuitable, mut last_error) = (None, None);
        for host in &self.config.hosts {
            match self.connect_to_host(host).await {
                Ok((connection, true)) => return Ok(connection),
                Ok((connection, false)) => drop(unsuitable.get_or_insert(connection)),
                Err(error) => last_error = Some(error),
            }
        }
        let no_match = || {
            Error::transient(format!(
                "no host of {} ({}) satisfies target_session_attrs",
                self.key, self.config.address
            ))
            .with_advice("Add a host of the required type, or change that parameter.")
        };
        unsuitable
            .filter(|_| self.config.is_condition_optional)
            .ok_or_else(|| last_error.unwrap_or_else(no_match))
    }

    /// Tries each address of `host`. The driver could resolve the name, but does not expose the address that it chose.
    async fn connect_to_host(&self, host: &Config) -> Result<(Connection, bool)> {
        let ([Host::Tcp(name)], []) = (host.get_hosts(), host.get_hostaddrs()) else {
            return self.with_timeout(self.connect_to_address(host)).await;
        };
        let addresses = self.with_timeout(lookup_host((name.as_str(), 0)).map(Ok)).await?;
        let mut result = Err(create_connection_error(name, "the host name has no address"));
        for address in addresses.map_err(|error| create_connection_error(name, error))? {
            result = self.with_timeout(self.connect_to_address(host.clone().hostaddr(address.ip()))).await;
            if result.is_ok() {
                break;
            }
        }
        result
    }

    /// Also returns whether the server satisfies `target_session_attrs`.
    async fn connect_to_address(&self, host: &Config) -> DriverResult<(Connection, bool)> {
        let ConnectionConfig { tls, fallback_ssl_mode, host_condition, .. } = &self.config;
        let (client, connection) = match (host.connect(tls.clone()).await, fallback_ssl_mode) {
            (Err(error), Some(mode))
                if error.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION) =>
            {
                host.clone().ssl_mode(*mode).connect(tls.clone()).await.map_err(|_| error)?
            }
            (result, _) => result?,
        };
        // The client's calls report any failure of this task.
        let task = tokio::spawn(connection).abort_handle();
        let is_suitable = match host_condition {
            Some(condition) => {
                client.query_typed_one(&format!("select {condition}"), &[]).await?.try_get(0)?
            }
            None => true,
        };
        Ok((Connection { client: Arc::new(client), config: Arc::new(host.clone()), task }, is_suitable))
    }

    /// Runs statements in one read-only transaction, in one round trip, with retries.
    pub async fn query_all<const N: usize>(&self, statements: [Statement<'_>; N]) -> Result<[Vec<Row>; N]> {
        retry_transient(|| async { self.open_session().await?.query_and_commit(statements).await }).await
    }

    pub async fn query(&self, sql: &str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        self.query_all([(sql, parameters)]).await.map(|[rows]| rows)
    }

    /// The first column of the first row.
    pub async fn query_value<T: FromSqlOwned>(&self, sql: &str, parameters: Parameters<'_>) -> Result<T> {
        get_column(get_first_row(&self.query(sql, parameters).await?)?, 0)
    }

    pub async fn with_timeout<T>(&self, call: impl Future<Output = DriverResult<T>>) -> Result<T> {
        let result = tokio::time::timeout(self.timeout, call).await.map_err(|_| {
            Error::failed(format!("PostgreSQL did not respond within source.timeout ({:?})", self.timeout))
                .with_advice("Check the server's load and locks, or raise source.timeout.")
        });
        result?.map_err(|error| convert_error(self.key, &self.config.address, &error))
    }

    /// Uses a thread with its own runtime, because the process may be about to shut its runtime down.
    fn cancel_and_close(&self, Connection { client, config, task }: Connection) {
        let tls = self.config.tls.clone();
        let thread = std::thread::Builder::new().spawn(move || {
            if let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_all().build() {
                let request = send_cancel_request(client.cancel_token(), &config, tls);
                // If this fails, the server still notices the closed connection at its next write.
                let _ = runtime.block_on(async { tokio::time::timeout(CANCEL_TIMEOUT, request).await });
            }
            // The connection is closed last, because a pooler forwards a cancel request only for a client that is still connected.
            task.abort();
        });
        let mut cancellations = self.cancellations.lock();
        cancellations.retain(|thread| !thread.is_finished());
        cancellations.extend(thread);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.cancellations.get_mut().drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Session<'_> {
    /// Runs `begin` and the settings of each transaction.
    pub async fn begin_transaction(&mut self, begin: &str) -> Result<()> {
        self.server.with_timeout(self.batch_execute(&self.server.format_begin(begin))).await?;
        self.is_in_transaction = true;
        Ok(())
    }

    /// Pipelines statements in the open transaction, or in a new one that it leaves open.
    pub async fn query_all<const N: usize>(
        &mut self,
        statements: [Statement<'_>; N],
    ) -> Result<[Vec<Row>; N]> {
        self.run_pipeline(statements, "").await
    }

    pub async fn query_and_commit<const N: usize>(
        mut self,
        statements: [Statement<'_>; N],
    ) -> Result<[Vec<Row>; N]> {
        let results = self.run_pipeline(statements, "commit").await?;
        self.release();
        Ok(results)
    }

    async fn run_pipeline<const N: usize>(
        &mut self,
        statements: [Statement<'_>; N],
        end: &str,
    ) -> Result<[Vec<Row>; N]> {
        let (server, client) = (self.server, &self.connection.client);
        let begin = if self.is_in_transaction { String::new() } else { server.format_begin(BEGIN) };
        let begin = format!("{begin}; select pg_is_in_recovery()");
        // Each future sends its request when it is first polled. The first error causes the later ones.
        let pipeline = async {
            let queries = join_all(statements.map(|(sql, parameters)| client.query_typed(sql, parameters)));
            let (begun, results, ended) =
                join3(client.simple_query(&begin), queries, client.batch_execute(end)).await;
            let (begun, results) = (begun?, results.into_iter().collect::<DriverResult<Vec<_>>>()?);
            ended.map(|()| (begun, results))
        };
        let (begun, results) = server.with_timeout(pipeline).await?;
        self.is_in_transaction = true;
        if server.must_be_primary && get_text(&begun, 0) != Some("f") {
            let cause = format!("{} now connects to a replica, whose data may be stale", server.key);
            return Err(Error::transient(cause).with_advice("Use a URL that connects only to the primary."));
        }
        let mut results = results.into_iter();
        Ok(std::array::from_fn(|_| results.next().unwrap_or_default()))
    }

    /// Returns the connection to the pool. No transaction may be open on it.
    pub fn release(mut self) {
        self.needs_cancel = false;
        self.server.idle.lock().push(self.connection.clone());
    }
}

impl Deref for Session<'_> {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.connection.client
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if self.needs_cancel && !self.is_closed() {
            self.server.cancel_and_close(self.connection.clone());
        }
    }
}

pub fn get_first_row(rows: &[Row]) -> Result<&Row> {
    rows.first().ok_or_else(|| Error::failed("a PostgreSQL query returned no row, but one was expected"))
}

pub fn get_column<'a, T: FromSql<'a>>(row: &'a Row, index: impl RowIndex + Display) -> Result<T> {
    row.try_get(index)
        .map_err(|error| Error::failed(format!("PostgreSQL returned an unexpected row: {error}")))
}

/// The first column of each row in which it is text and not null.
pub fn collect_first_column(rows: &[Row]) -> Vec<String> {
    rows.iter().filter_map(|row| row.try_get(0).ok()).collect()
}

pub fn iterate_text_rows(messages: &[SimpleQueryMessage]) -> impl Iterator<Item = &SimpleQueryRow> {
    messages.iter().filter_map(|message| match message {
        SimpleQueryMessage::Row(row) => Some(row),
        _ => None,
    })
}

/// A column of the first row of a simple query's results.
pub fn get_text(messages: &[SimpleQueryMessage], index: usize) -> Option<&str> {
    iterate_text_rows(messages).next()?.try_get(index).ok()?
}

pub fn quote_identifier(identifier: &str) -> String {
    format!("\"{}\"", identifier.replace('"', "\"\""))
}

/// The result is valid for either value of `standard_conforming_strings`.
pub fn quote_literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', r"\\").replace('\'', "''"))
}
