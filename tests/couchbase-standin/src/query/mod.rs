//! The query service: from a request's body to its response.

mod error;
mod explain;
mod field;
mod lexer;
mod parser;
mod plan;
mod response;
mod scan;
mod statement;

use hyper::Response;
use serde_json::{Map, Value, json};

use crate::cluster::Cluster;
use crate::http::Chunks;
use crate::{Collection, Fault, lock};
use error::QueryError;
use plan::{Access, Plan};
use response::{Completion, Envelope, Rows};
use scan::Scan;
pub use statement::Index;
use statement::{Select, Statement};

type Request = Map<String, Value>;
type Outcome = Result<(Rows, Completion), QueryError>;

pub async fn handle_request(cluster: &Cluster, body: &[u8], authenticated: bool) -> Response<Chunks> {
    let mut envelope = Envelope::new();
    let outcome = match serde_json::from_slice::<Request>(body) {
        _ if !authenticated => {
            cluster.update_counters(|counters| counters.auth_failures += 1);
            Err(QueryError::unauthenticated())
        }
        Err(error) => Err(QueryError::bad_request(error)),
        Ok(request) => {
            envelope.client_context_id =
                get_string_field(&request, "client_context_id").unwrap_or_default().into();
            execute_statement(cluster, &request).await
        }
    };
    match outcome {
        Ok((rows, completion)) => envelope.build_results_response(rows, completion),
        Err(error) => envelope.build_error_response(&error),
    }
}

async fn execute_statement(cluster: &Cluster, request: &Request) -> Outcome {
    let statement =
        get_string_field(request, "statement").ok_or_else(|| QueryError::bad_request("no statement"))?;
    cluster.update_counters(|counters| counters.queries += 1);
    lock(&cluster.statements).insert(statement.into());

    let mut rows = Rows::default();
    match parser::parse_statement(statement)? {
        Statement::Select(select) => return run_select(cluster, &select, request).await,
        Statement::Explain(select) => {
            let (_, plan) = prepare_select(cluster, &select, request)?;
            let explained = statement.trim_start()["EXPLAIN".len()..].trim_start();
            let row = json!({"plan": explain::explain_select(&select, &plan), "text": explained});
            rows.start_row().extend(row.to_string().bytes());
        }
        _ if request.get("readonly") == Some(&json!(true)) => {
            return Err(QueryError::read_only());
        }
        Statement::CreateCollection(path) => {
            _ = cluster.ensure_collection(path.each_ref().map(String::as_str))
        }
        Statement::DropCollection(path) => cluster.remove_collection(&resolve_keyspace(cluster, &path)?),
        Statement::CreateIndex { keyspace, index, if_not_exists } => {
            let collection = resolve_keyspace(cluster, &keyspace)?;
            let mut indexes = collection.lock_indexes();
            if indexes.iter().all(|existing| existing.name != index.name) {
                indexes.push(index);
            } else if !if_not_exists {
                return Err(QueryError::index_exists(&index.name));
            }
        }
    }
    Ok((rows, Completion::Success))
}

async fn run_select(cluster: &Cluster, select: &Select, request: &Request) -> Outcome {
    let request_plus = match get_string_field(request, "scan_consistency") {
        None | Some("not_bounded") => false,
        Some("request_plus") => true,
        Some(other) => return Err(QueryError::bad_request(format!("scan_consistency {other}"))),
    };
    let (collection, plan) = prepare_select(cluster, select, request)?;
    let scan = Scan::bind(select, &plan, request)?;
    cluster.update_counters(|counters| {
        counters.selects += 1;
        counters.request_plus += u64::from(request_plus);
    });

    let fault = lock(&cluster.query_faults).next_request();
    let (max_rows, completion) = match fault {
        Some(Fault::QueryNoReply) => std::future::pending().await,
        Some(Fault::QueryTemporaryFailure) => return Err(QueryError::unavailable()),
        Some(Fault::QueryNoIndex) => return Err(QueryError::no_index(collection.path())),
        Some(Fault::QuerySequentialScanDenied) => {
            return Err(QueryError::sequential_scan_denied(collection.path()));
        }
        Some(Fault::QueryErrorAfterRows(rows)) => (rows, Completion::Error(QueryError::scan_timed_out())),
        Some(Fault::QueryStoppedAfterRows(rows)) => (rows, Completion::Stopped),
        Some(Fault::QueryDropAfterRows(rows)) => (rows, Completion::Disconnected),
        _ => (usize::MAX, Completion::Success),
    };

    let indexed_at = collection.lock_store().get_last_due_time();
    if let Some(indexed_at) = indexed_at.filter(|_| request_plus && plan.uses_index()) {
        tokio::time::sleep_until(indexed_at.into()).await;
    }
    let (found, fetches) = scan.run(&mut collection.lock_store());
    let mut rows = Rows::default();
    scan.write_rows(&found, max_rows, &mut rows);
    cluster.update_counters(|counters| {
        counters.rows += rows.count;
        counters.query_fetches += fetches;
    });
    Ok((rows, completion))
}

fn prepare_select(
    cluster: &Cluster,
    select: &Select,
    request: &Request,
) -> Result<(Collection, Plan), QueryError> {
    let collection = resolve_keyspace(cluster, &select.keyspace)?;
    let mut indexes = collection.lock_indexes().clone();
    indexes.retain(|index| {
        index.key_prefix.as_ref().is_none_or(|prefix| select.implies_prefix(prefix, request))
    });
    let plan = Plan::choose(select, &indexes, cluster.options.sequential_scan);
    let plan = plan.ok_or_else(|| QueryError::no_index(collection.path()))?;
    if matches!(plan.access, Access::Sequential) && collection.denies_sequential_scans() {
        return Err(QueryError::sequential_scan_denied(collection.path()));
    }
    Ok((collection, plan))
}

fn resolve_keyspace(cluster: &Cluster, keyspace: &[String; 3]) -> Result<Collection, QueryError> {
    let path = keyspace.each_ref().map(String::as_str);
    cluster.find_collection(path).map_err(|unknown| QueryError::unknown(unknown, path))
}

fn get_string_field<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.get(name)?.as_str()
}
