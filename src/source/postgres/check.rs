//! The diagnoses of `check`: the server and the role, the source's limitations, and the plan of a fetch by id.

use std::collections::BTreeSet;
use std::time::Duration;

use itertools::Itertools;
use serde_json::Value;
use tokio_postgres::types::Type;

use super::connection::{BEGIN, Server, get_column, get_first_row};
use super::reader::Postgres;
use super::replication::begin_after_replay;
use super::row::RawValue;
use crate::error::{Error, Result};
use crate::model::diagnosis::Diagnosis;
use crate::reconcile::sample_stats::SAMPLE_SIZE;

const DESCRIBE_SERVER: &str = "select format('PostgreSQL %s%s, database %s, role %s', \
    split_part(current_setting('server_version'), ' ', 1), \
    case when pg_is_in_recovery() then ' (a replica)' end, current_database(), current_user)";
/// The planner prefers a full scan for a small table. With these settings it uses an index if one exists.
const PREFER_INDEXES: &str = "select set_config(name, 'off', true) \
                              from unnest(array['enable_seqscan', 'enable_hashjoin', 'enable_mergejoin']) name";
/// `check` is interactive, so it waits less for a replica than a run does.
const MAX_REPLAY_WAIT: Duration = Duration::from_secs(10);

pub async fn diagnose_source(source: &Postgres) -> Result<Vec<Diagnosis>> {
    let server = &source.scan_server;
    if source.waits_for_replay {
        let (primary, timeout) = (source.confirm_server.as_ref(), server.timeout.min(MAX_REPLAY_WAIT));
        begin_after_replay(server, primary, BEGIN, timeout).await?.query_and_commit([]).await?;
    }
    let rows = server.query(&source.relation.build_first_ids_sql(SAMPLE_SIZE), &[]).await?;
    if rows.iter().any(|row| matches!(row.try_get::<_, Option<RawValue<'_>>>(0), Ok(None))) {
        let cause = format!("the column `{}` is null in some rows", source.config.id);
        return Err(Error::job("source.id", cause).with_advice("Exclude those rows with a `query`."));
    }
    let plan_diagnosis = check_fetch_plan(source).await?;
    let mut diagnoses =
        vec![Diagnosis::ok("source", server.query_value::<String>(DESCRIBE_SERVER, &[]).await?)];
    diagnoses.extend(
        source.capabilities.limitations.iter().map(|limitation| Diagnosis::warning("source", limitation)),
    );
    diagnoses.extend(check_statement_timeout(server).await?);
    diagnoses.push(plan_diagnosis);
    Ok(diagnoses)
}

/// Uses `explain` without `analyze`, so the statement is not executed.
async fn check_fetch_plan(source: &Postgres) -> Result<Diagnosis> {
    let relation = &source.relation;
    let sql = format!("explain (format json) {}", relation.build_fetch_sql());
    let ids = relation.filter_ids(&["0", "00000000-0000-0000-0000-000000000000"]);
    let [_, rows] = source
        .get_current_server()
        .query_all([(PREFER_INDEXES, &[]), (&sql, &[(&ids, Type::TEXT_ARRAY)])])
        .await?;
    let RawValue(json) = get_column(get_first_row(&rows)?, 0)?;
    let plan: Value = serde_json::from_slice(json)
        .map_err(|_| Error::failed("PostgreSQL returned a query plan that is not JSON"))?;

    let mut tables = BTreeSet::new();
    collect_full_scans(&plan[0]["Plan"], &mut tables);
    if tables.is_empty() {
        return Ok(Diagnosis::ok("plan", "a fetch by id uses an index"));
    }
    let tables = tables.iter().map(|table| format!("`{table}`")).join(", ");
    let cause = format!("each fetch by id reads all of {tables}, which slows every recheck and repair");
    let warning = Diagnosis::warning("plan", cause).with_key("source.id");
    Ok(match &relation.table {
        Some(table) => warning.with_advice("Create an index on the id column.").with_fix_statement(Some(
            format!("create index concurrently on {table} ({});", relation.id.quoted_name),
        )),
        None => warning.with_advice(
            "Create indexes on the id column and the join columns, and select the id without a cast.",
        ),
    })
}

/// Adds each table that `node` or one of its descendants reads in full.
fn collect_full_scans<'a>(node: &'a Value, tables: &mut BTreeSet<&'a str>) {
    let is_full_scan = match node["Node Type"].as_str() {
        Some("Seq Scan") => true,
        Some("Index Scan" | "Index Only Scan") => node["Index Cond"].is_null(),
        Some("Bitmap Heap Scan") => node["Recheck Cond"].is_null(),
        _ => false,
    };
    tables.extend(node["Relation Name"].as_str().filter(|_| is_full_scan));
    node["Plans"].as_array().into_iter().flatten().for_each(|child| collect_full_scans(child, tables));
}

async fn check_statement_timeout(server: &Server) -> Result<Option<Diagnosis>> {
    let timeout: String = server.query_value("select current_setting('statement_timeout')", &[]).await?;
    let cause = format!(
        "statement_timeout is {timeout}, and a count or the scan of a view or a query is a single statement"
    );
    Ok((timeout != "0").then(|| {
        Diagnosis::warning("source", cause)
            .with_advice("Disable the timeout if such a statement can take longer.")
            .with_fix_statement(Some("alter role current_user set statement_timeout = 0;".to_owned()))
    }))
}
