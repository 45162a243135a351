//! Connects to the source, and determines what a run may assume about it.

use std::time::{Duration, SystemTime};

use itertools::Itertools;

use super::catalog::Catalog;
use super::catalog::allow_list::{FORBID_ROW_SECURITY, find_row_security, list_limitations};
use super::catalog::state::CatalogState;
use super::config::PostgresConfig;
use super::connection::Server;
use super::formatting::ServerInfo;
use super::reader::Postgres;
use super::relation::{Relation, Target};
use super::replication::can_measure_lag;
use crate::error::{Error, Result};
use crate::index::IndexReader;
use crate::reconcile::sample_stats::SAMPLE_SIZE;
use crate::source::SourceCapabilities;
use crate::source::context::JobSettings;
use crate::util::text::format_name_list;

impl Postgres {
    pub async fn connect(config: &PostgresConfig) -> Result<Self> {
        let mut scan_server = Server::new("source.url", &config.url, config)?;
        let mut confirm_server = config
            .confirm_url
            .as_ref()
            .map(|url| Server::new("source.confirm_url", url, config))
            .transpose()?;
        let current = confirm_server.as_ref().unwrap_or(&scan_server);
        let (info, started_at) = (ServerInfo::read(current).await?, read_start_time(current).await);
        let relation = Relation::new(&Target::resolve(current, config).await?, &info, config)?;

        let current = confirm_server.as_mut().unwrap_or(&mut scan_server);
        current.must_be_primary = !info.is_replica;
        let current_key = current.key;
        let (state, mut limitations) = examine_server(current, &relation, config).await?;
        if confirm_server.is_some() {
            let (_, others) = examine_server(&mut scan_server, &relation, config).await?;
            limitations = limitations.into_iter().chain(others).unique().collect();
        }
        let staleness_error = match (info.is_replica, limitations.as_slice()) {
            _ if config.authoritative => None,
            (true, _) => {
                let cause = "the server is a replica, so a write could replace new data with old data";
                Some(
                    Error::job(current_key, cause)
                        .with_advice("Set source.confirm_url to the URL of the primary."),
                )
            }
            (false, []) => None,
            (false, reasons) => Some(Error::job("source.authoritative", reasons.join("; and ")).with_advice(
                "A write could delete live documents or overwrite newer ones. Read the original tables, \
                 or set source.authoritative = true if this source is current and complete.",
            )),
        };
        let enforces_allow_list = staleness_error.is_none() && !config.authoritative;

        if info.is_replica {
            limitations
                .push(format!("{current_key} is a replica, which may lack the primary's latest changes"));
        }
        let waits_for_replay = (info.is_replica || confirm_server.is_some())
            && can_measure_lag(&scan_server, confirm_server.as_ref(), &mut limitations).await?;
        let has_same_oids = confirm_server.is_none()
            || waits_for_replay && scan_server.query_value::<bool>("select pg_is_in_recovery()", &[]).await?;
        let capabilities = SourceCapabilities {
            has_version: config.version.is_some(),
            has_updated_at: config.updated_at.is_some(),
            time_fields: relation.time_columns.iter().chain(&config.updated_at).cloned().collect(),
            has_cheap_bodies: true,
            staleness_error,
            limitations,
            host: Some(scan_server.config.address.clone()),
            database: Some(info.database),
            transaction_timeout: config.timeout,
            started_at,
            ..SourceCapabilities::default()
        };
        Ok(Self {
            config: config.clone(),
            scan_server,
            confirm_server,
            waits_for_replay,
            has_same_oids,
            relation,
            catalog: Catalog::new(state, enforces_allow_list),
            invalid_ids: Default::default(),
            capabilities,
        })
    }

    /// Fails if `job` may use a column that the role cannot read. Such a column would look like a removed field.
    pub(super) fn ensure_columns_readable(&self, job: JobSettings<'_>) -> Result<()> {
        let expressions = [job.document.transform.as_deref(), job.index_routing, job.index_target];
        let is_used = |column: &&String| {
            let is_listed = |field: &String| field == *column || field.starts_with(&format!("{column}."));
            let is_word_character = |c: char| c.is_alphanumeric() || c == '_';
            let is_mentioned = |expression: &str| {
                expression.match_indices(column.as_str()).any(|(start, name)| {
                    !expression[..start].ends_with(is_word_character)
                        && !expression[start + name.len()..].starts_with(is_word_character)
                })
            };
            job.document.fields.as_ref().is_none_or(|fields| fields.iter().any(is_listed))
                || expressions.into_iter().flatten().any(is_mentioned)
        };
        let columns = Vec::from_iter(self.relation.hidden_columns.iter().filter(is_used));
        if columns.is_empty() {
            return Ok(());
        }
        let cause = format!("the role may not read the columns {}", format_name_list(columns));
        Err(Error::job("source.table", cause)
            .with_advice("Grant it `select` on them, or list only readable columns in document.fields."))
    }

    /// Formats the ids of a `char(n)` key with or without padding, to match the ids in `index`.
    pub(super) async fn detect_id_padding(&mut self, index: &dyn IndexReader) -> Result<()> {
        let server = self.confirm_server.as_ref().unwrap_or(&self.scan_server);
        let sampled = index.sample_ids(SAMPLE_SIZE).await?;
        let sampled_ids = Vec::from_iter(sampled.iter().map(|(id, _)| id.as_str()));
        if sampled_ids.is_empty() || self.relation.match_id_padding(server, &sampled_ids).await? {
            return Ok(());
        }
        // Only a key shorter than `n` has two forms, and the sample may contain no such key.
        let rows = self.scan_server.query(&self.relation.build_padded_ids_sql(SAMPLE_SIZE), &[]).await?;
        let padded_ids = rows.iter().filter_map(|row| row.try_get::<_, &str>(0).ok());
        let both_forms = Vec::from_iter(
            padded_ids.flat_map(|id| [id, id.trim_end_matches(' ')]).filter(|id| !id.is_empty()),
        );
        let located = index.locate_copies(&both_forms).await?;
        let located_ids = Vec::from_iter(located.iter().map(|(id, _)| id.as_str()));
        self.relation.match_id_padding(server, &located_ids).await.map(drop)
    }
}

/// Applies the relation's settings to `server`, and lists the reasons why its data may be stale or incomplete.
async fn examine_server(
    server: &mut Server,
    relation: &Relation,
    config: &PostgresConfig,
) -> Result<(CatalogState, Vec<String>)> {
    server.settings.clone_from(&relation.settings);
    let state = CatalogState::read(server, relation, &[]).await?;
    let row_security = find_row_security(server, relation, &state).await?;
    if row_security.is_none() && !config.authoritative {
        // A read then fails if a policy is added later, or applies to a table that only some rows' functions read.
        server.settings += FORBID_ROW_SECURITY;
    }
    let limitations = list_limitations(&state).into_iter().chain(row_security).collect();
    Ok((state, limitations))
}

/// Uses the uptime, so that the server's clock need not agree with the local clock.
async fn read_start_time(server: &Server) -> Option<SystemTime> {
    let sql = "select extract(epoch from clock_timestamp() - pg_postmaster_start_time())::float8";
    let uptime = Duration::try_from_secs_f64(server.query_value(sql, &[]).await.ok()?).ok()?;
    SystemTime::now().checked_sub(uptime)
}
