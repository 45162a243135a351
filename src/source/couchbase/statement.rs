//! All the SQL++ that trueup sends. Keys are passed as parameters, and names are quoted in backticks.

use itertools::Itertools;
use serde_json::Value;

use super::config::CouchbaseConfig;
use crate::source::key_filter::KeyRange;

#[derive(Clone, Debug)]
pub struct Statement {
    pub text: String,
    pub parameters: Vec<(&'static str, Value)>,
    /// Whether the result may omit the latest writes.
    pub allows_stale_index: bool,
}

/// The columns of a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Columns {
    Keys,
    /// The key, the CAS, the expiry and the update time.
    Stamps,
}

pub struct StatementBuilder {
    pub keyspace: String,
    updated_at: Option<String>,
}

impl StatementBuilder {
    pub fn new(config: &CouchbaseConfig) -> Self {
        Self {
            keyspace: quote_path([&config.bucket, &config.scope, &config.collection].map(String::as_str)),
            updated_at: config.updated_at.as_ref().map(|path| quote_path(path.split('.'))),
        }
    }

    /// Selects the first `size` keys of `range`. The CAS is selected as text, because a JSON number may be rounded.
    pub fn build_page_query(&self, range: &KeyRange, columns: Columns, size: usize) -> Statement {
        let updated_at = self.updated_at.as_ref().map(|path| format!(", d.{path}")).unwrap_or_default();
        let row = match columns {
            Columns::Keys => "[META(d).id]".to_owned(),
            Columns::Stamps => format!("[META(d).id, TOSTRING(META(d).cas), META(d).expiration{updated_at}]"),
        };
        self.build_select(&row, range, &format!(" ORDER BY META(d).id LIMIT {size}"))
    }

    /// Selects the key at `offset` in `range`. Any key is a valid boundary, so the index may be stale.
    pub fn build_split_point_query(&self, range: &KeyRange, offset: usize) -> Statement {
        let clauses = format!(" ORDER BY META(d).id LIMIT 1 OFFSET {offset}");
        Statement { allows_stale_index: true, ..self.build_select("META(d).id", range, &clauses) }
    }

    pub fn build_count_query(&self, range: &KeyRange) -> Statement {
        self.build_select("COUNT(*)", range, "")
    }

    /// Selects the data service's document count, which does not read an index.
    pub fn build_total_count_query(&self) -> Statement {
        let text = format!("SELECT RAW COUNT(*) FROM {} AS d", self.keyspace);
        Statement { text, parameters: Vec::new(), allows_stale_index: true }
    }

    /// The statement for an operator to run. The document key is the leading index key, because an index omits
    /// the documents that lack its leading field.
    pub fn format_create_index(&self) -> String {
        let updated_at = self.updated_at.as_ref().map(|path| format!(", {path}")).unwrap_or_default();
        format!(
            "CREATE INDEX ix_trueup ON {} (META().id, META().cas, META().expiration{updated_at})",
            self.keyspace
        )
    }

    fn build_select(&self, row: &str, range: &KeyRange, clauses: &str) -> Statement {
        let end_condition = if range.end.is_some() { " AND META(d).id < $high" } else { "" };
        let text = format!(
            "SELECT RAW {row} FROM {} AS d WHERE META(d).id >= $low{end_condition}{clauses}",
            self.keyspace
        );
        let mut parameters = vec![("low", range.start.as_str().into())];
        parameters.extend(range.end.as_deref().map(|end| ("high", end.into())));
        Statement { text, parameters, allows_stale_index: false }
    }
}

fn quote_path<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let quote = |name: &str| format!("`{}`", name.replace('\\', "\\\\").replace('`', "``"));
    names.into_iter().map(quote).join(".")
}
