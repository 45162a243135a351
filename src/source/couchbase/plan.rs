//! Uses `EXPLAIN` to find out how the query service lists the keys.

use serde_json::Value;

use super::lister::KeyLister;
use super::statement::Columns;
use crate::error::{Error, Result};
use crate::model::diagnosis::Diagnosis;
use crate::net::retry::generate_delays;

/// How the collection's keys are listed.
pub struct ListingPlan {
    pub access: AccessMethod,
    /// The name of the index that lists the keys. Empty for a sequential scan.
    pub index: String,
    /// The statement that creates a covering index for this job.
    pub create_index: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AccessMethod {
    /// The index contains the keys and their stamps.
    Covering,
    /// The index contains only keys, like a primary index, so each stamp needs a key-value read.
    KeysOnly,
    /// No index is used. Each page of keys reads the whole collection, and each stamp needs a key-value read.
    SequentialScan,
}

/// Why a query plan is unsuitable for paginating the keys.
#[derive(Debug, PartialEq, Eq)]
enum PlanRejection {
    /// No index matches the statement. An offline index gives the same result.
    NoIndex,
    SequentialScan,
    /// The plan fetches every body.
    Fetch,
    /// For each page, the plan reads the rest of the range from this index and sorts it.
    Sort(String),
}

impl ListingPlan {
    /// If no index is usable, returns a job error with the `CREATE INDEX` statement.
    pub async fn discover(lister: &KeyLister, allows_sequential_scan: bool) -> Result<Self> {
        let create_index = lister.statements.format_create_index();
        let build_error = |cause: &str, advice: &str| {
            Error::job("source.collection", cause)
                .with_advice(advice)
                .with_statement(format!("{create_index};"))
        };
        let mut delays = generate_delays(fastrand::u64(..)).enumerate();
        let (access, index) = loop {
            if let Ok(index) = find_index(lister, Columns::Stamps).await? {
                break (AccessMethod::Covering, index);
            }
            match find_index(lister, Columns::Keys).await? {
                Ok(index) => break (AccessMethod::KeysOnly, index),
                Err(PlanRejection::SequentialScan) if allows_sequential_scan => {
                    break (AccessMethod::SequentialScan, String::new());
                }
                Err(PlanRejection::Sort(index)) => {
                    let cause = format!(
                        "the Couchbase index {index} does not return the keys in order, so the query service would sort the \
                         rest of the range for each page"
                    );
                    let advice = "Replace it with the index of the SQL++ statement below, and wait until that is online.";
                    return Err(build_error(&cause, advice));
                }
                Err(_) => {}
            }
            let Some((attempt, delay)) = delays.next() else {
                let alternative = if allows_sequential_scan {
                    "source.sequential_scan requires Couchbase 7.6 and the role query_use_sequential_scans."
                } else {
                    "For a small collection on Couchbase 7.6 or later, you can instead set \
                     source.sequential_scan = true and grant the role query_use_sequential_scans."
                };
                let advice = format!(
                    "Run the SQL++ statement below, and wait until the index is online. {alternative}"
                );
                return Err(build_error("no Couchbase index lists the keys of this collection", &advice));
            };
            if attempt == 0 {
                tracing::warn!(
                    "no Couchbase index lists the keys. Retrying for about 15 s, in case the index is offline."
                );
            }
            tokio::time::sleep(delay).await;
        };
        Ok(Self { access, index, create_index })
    }

    /// Explains why each stamp needs a key-value read. Returns `None` for a covering index.
    pub fn describe_missing_stamps(&self) -> Option<String> {
        let cause = match self.access {
            AccessMethod::Covering => return None,
            AccessMethod::KeysOnly => &format!("the Couchbase index {} lists only keys", self.index),
            AccessMethod::SequentialScan => {
                "a sequential scan reads the whole collection for each page of keys"
            }
        };
        Some(format!(
            "{cause}, so scans are slower: the CAS or update time of each document needs a key-value read"
        ))
    }

    pub fn to_diagnosis(&self) -> Diagnosis {
        match self.describe_missing_stamps() {
            None => {
                Diagnosis::ok("plan", format!("the index {} covers the keys and their stamps", self.index))
            }
            Some(cause) => Diagnosis::warning("plan", cause)
                .with_advice("Create a covering index.")
                .with_fix_statement(Some(format!("{};", self.create_index))),
        }
    }
}

/// Returns the name of the index that lists `columns`, if every range has a usable plan. A partial index matches
/// only the ranges that its condition covers.
async fn find_index(lister: &KeyLister, columns: Columns) -> Result<Result<String, PlanRejection>> {
    let mut index = Ok(String::new());
    for range in lister.key_filter.get_ranges() {
        let statement = lister.statements.build_page_query(&range, columns, 1_000);
        let explained = lister.connection.explain_statement(statement).await?;
        index = explained.as_ref().map_or(Err(PlanRejection::NoIndex), check_plan);
        if index.is_err() {
            break;
        }
    }
    Ok(index)
}

/// Returns the name of the index, if it covers the statement, returns the keys in order and stops at the limit.
fn check_plan(explained: &Value) -> Result<String, PlanRejection> {
    let (mut operators, mut pending) = (Vec::new(), vec![&explained["plan"]]);
    while let Some(operator) = pending.pop() {
        operators.push(operator);
        pending.extend(["~children", "scans"].iter().filter_map(|key| operator[key].as_array()).flatten());
        pending.extend(["~child", "scan"].iter().filter_map(|key| operator.get(key)));
    }
    let has_operator = |name: &str| operators.iter().any(|operator| operator["#operator"] == name);
    let scans = Vec::from_iter(operators.iter().filter(|operator| operator["index"].is_string()));
    let index =
        scans.first().and_then(|scan| scan["index"].as_str()).ok_or(PlanRejection::NoIndex)?.to_owned();
    let is_paged = |scan: &&&Value| scan.get("index_order").is_some() && scan.get("limit").is_some();
    if scans.iter().any(|scan| scan["using"] == "sequentialscan") {
        Err(PlanRejection::SequentialScan)
    } else if has_operator("Order") || !scans.iter().all(is_paged) {
        Err(PlanRejection::Sort(index))
    } else if has_operator("Fetch") {
        Err(PlanRejection::Fetch)
    } else {
        Ok(index)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_scan_needs_an_index_order_a_limit_and_no_later_sort() {
        let check = |removed_key: &str, next_operator: &str| {
            let mut scan = json!({"#operator": "IndexScan3", "index": "ix", "index_order": [{"keypos": 0}], "limit": "9"});
            scan.as_object_mut().unwrap().remove(removed_key);
            check_plan(&json!({"plan": {"~children": [scan, {"#operator": next_operator}]}}))
        };
        assert_eq!(check("", "Limit"), Ok("ix".to_owned()));
        for (removed_key, next_operator) in [("index_order", "Limit"), ("limit", "Limit"), ("", "Order")] {
            assert_eq!(check(removed_key, next_operator), Err(PlanRejection::Sort("ix".to_owned())));
        }
    }
}
