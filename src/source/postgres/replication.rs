//! Waits until a replica has replayed the changes that a read must see.

use std::time::Duration;

use bytesize::ByteSize;
use humantime::format_duration;
use tokio::time::{Instant, sleep};

use super::connection::{BEGIN, Server, Session, get_text};
use crate::error::{Error, Result};

const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The receiver's status is `hidden` for a role without `pg_read_all_stats`.
const STATUS_SQL: &str = "select pg_is_in_recovery(), pg_last_wal_replay_lsn() - '0/0', pg_last_wal_receive_lsn() - '0/0', \
                      case when pg_is_in_recovery() then pg_is_wal_replay_paused() end, \
                      (select coalesce(status, 'hidden') from pg_stat_wal_receiver)";

struct ReplicaStatus {
    is_replica: bool,
    replayed_position: i64,
    received_position: i64,
    is_paused: bool,
    /// Also true if a WAL receiver runs whose status is hidden.
    is_streaming: bool,
}

impl ReplicaStatus {
    /// Reads the status and then runs `next_statements`, in one message, so that a pooler sends both to one server.
    async fn read(session: &Session<'_>, next_statements: &str) -> Result<Self> {
        let sql = format!("{BEGIN}; {STATUS_SQL}; commit; {next_statements}");
        let messages = session.server.with_timeout(session.simple_query(&sql)).await?;
        let get_position = |index| get_text(&messages, index).and_then(|text| text.parse().ok()).unwrap_or(0);
        Ok(Self {
            is_replica: get_text(&messages, 0) != Some("f"),
            replayed_position: get_position(1),
            received_position: get_position(2),
            is_paused: get_text(&messages, 3) == Some("t"),
            is_streaming: matches!(get_text(&messages, 4), Some("streaming" | "hidden")),
        })
    }
}

/// Returns whether the lag of a server that may be a replica can be measured, and adds any limitation of the
/// measurement. Aurora lacks the WAL functions, and a role may be denied them.
pub async fn can_measure_lag(
    replica: &Server,
    primary: Option<&Server>,
    limitations: &mut Vec<String>,
) -> Result<bool> {
    let is_supported = async {
        replica.query(STATUS_SQL, &[]).await?;
        get_wal_position(primary).await
    };
    if let Err(error) = is_supported.await {
        // Distinguishes a server that is down from one that lacks the WAL functions.
        for server in [replica].into_iter().chain(primary) {
            server.query("select", &[]).await?;
        }
        tracing::debug!("the replica's lag cannot be measured: {error}");
        limitations.push(
            "the replica's lag cannot be measured, because the server's WAL functions are unavailable".into(),
        );
        return Ok(false);
    }
    let sees_receiver: bool =
        replica.query_value("select pg_has_role('pg_read_all_stats', 'usage')", &[]).await?;
    if primary.is_none() && !sees_receiver {
        let limitation = "the role lacks pg_read_all_stats, so it cannot see whether the replica is disconnected from its primary";
        limitations.push(limitation.into());
    }
    Ok(true)
}

async fn get_wal_position(primary: Option<&Server>) -> Result<Option<i64>> {
    let sql = "select (case when pg_is_in_recovery() then pg_last_wal_replay_lsn() else pg_current_wal_lsn() end - '0/0')::int8";
    match primary {
        Some(primary) => primary.query_value(sql, &[]).await,
        None => Ok(None),
    }
}

/// Runs `begin` once `replica` has replayed up to the current position of `primary`. Without `primary`,
/// the replica must be streaming and have replayed what it had received.
pub async fn begin_after_replay<'a>(
    replica: &'a Server,
    primary: Option<&Server>,
    begin: &str,
    timeout: Duration,
) -> Result<Session<'a>> {
    let mut target_position = get_wal_position(primary).await?;
    let mut session = replica.open_session().await?;
    let (started, begin) = (Instant::now(), replica.format_begin(begin));
    loop {
        let status = ReplicaStatus::read(&session, &begin).await?;
        let has_target = primary.is_some() || status.is_streaming;
        let lag = has_target
            .then(|| *target_position.get_or_insert(status.received_position) - status.replayed_position);
        if !status.is_replica || lag.is_some_and(|lag| lag <= 0) {
            session.is_in_transaction = true;
            return Ok(session);
        }
        replica.with_timeout(session.batch_execute("rollback")).await?;
        if started.elapsed() >= timeout {
            session.release();
            return Err(create_lag_error(replica.key, &status, lag, timeout));
        }
        sleep((started.elapsed() / 2).min(MAX_POLL_INTERVAL)).await;
    }
}

fn create_lag_error(key: &str, status: &ReplicaStatus, lag: Option<i64>, timeout: Duration) -> Error {
    let amount = lag.map_or("unknown".to_owned(), |lag| format!("{} of WAL", ByteSize(lag.unsigned_abs())));
    let (reason, advice) = match (status.is_paused, status.is_streaming) {
        (true, _) => (", and its replay is paused", "Run `select pg_wal_replay_resume()` on the replica."),
        (_, false) => (", and it is not streaming from its primary", "Restore replication."),
        _ => ("", "Raise source.timeout, or read from the primary."),
    };
    let timeout = format_duration(timeout);
    let cause =
        format!("the replica at {key} is behind: its lag is {amount} after waiting {timeout}{reason}");
    Error::failed(cause).with_advice(advice)
}
