//! Finds the columns that contain the index's ids, for `init`.

use bytes::Bytes;
use tokio_postgres::types::Type;

use super::config::PostgresConfig;
use super::connection::{Server, collect_first_column};
use super::formatting::ServerInfo;
use super::relation::{Relation, Target};
use crate::error::Result;
use crate::source::infer::IdCandidate;

/// Each column without an index costs a full scan of the table.
const MAX_UNINDEXED_COLUMNS: usize = 8;

/// Searches the unique columns, then the columns named like an id, then the others. It stops after the
/// first group in which a column contains at least half of `ids`. If `id_column` is set, only it is searched.
pub async fn find_id_candidates(
    config: &PostgresConfig,
    id_column: Option<&str>,
    ids: &[&str],
) -> Result<Vec<IdCandidate>> {
    let mut server = Server::new("source.url", &config.url, config)?;
    let (info, target) = (ServerInfo::read(&server).await?, Target::resolve(&server, config).await?);
    let build_relation = |name: &str| {
        let config = PostgresConfig { id: name.to_owned(), document: None, ..config.clone() };
        Relation::new(&target, &info, &config)
    };
    if let Some(name) = id_column {
        return Ok(vec![read_candidate(&mut server, build_relation(name)?, name, ids).await?]);
    }
    let columns = target.columns.readable.iter().map(|column| column.name.clone());
    let unique = list_unique_columns(&server, target.table.as_deref()).await?;
    let has_id_suffix =
        |name: &String| ["id", "key"].iter().any(|suffix| name.to_lowercase().ends_with(suffix));
    let (mut likely, others): (Vec<_>, Vec<_>) =
        columns.filter(|name| !unique.contains(name)).partition(has_id_suffix);
    likely.sort_by_key(String::len);
    let mut candidates = Vec::<IdCandidate>::new();
    for (group, is_unique) in [(unique, true), (likely, false), (others, false)] {
        for name in group {
            if candidates.iter().filter(|candidate| !candidate.is_unique).count() == MAX_UNINDEXED_COLUMNS {
                break;
            }
            match build_relation(&name) {
                Ok(relation) => candidates.push(IdCandidate {
                    is_unique,
                    ..read_candidate(&mut server, relation, &name, ids).await?
                }),
                // The column's type cannot be an id.
                Err(error) if error.key.as_deref() == Some("source.id") => {}
                Err(error) => return Err(error),
            }
        }
        if candidates.iter().any(|candidate| candidate.records.len() * 2 >= ids.len()) {
            break;
        }
    }
    Ok(candidates)
}

/// The primary key comes first.
async fn list_unique_columns(server: &Server, table: Option<&str>) -> Result<Vec<String>> {
    let sql = "select a.attname::text from pg_index i join pg_attribute a on a.attrelid = i.indrelid and a.attnum = i.indkey[0] \
               where i.indrelid = $1::regclass and i.indisunique and i.indnkeyatts = 1 \
               group by a.attname, a.attnum order by bool_or(i.indisprimary) desc, a.attnum";
    Ok(collect_first_column(&server.query(sql, &[(&table, Type::TEXT)]).await?))
}

async fn read_candidate(
    server: &mut Server,
    mut relation: Relation,
    name: &str,
    ids: &[&str],
) -> Result<IdCandidate> {
    server.settings.clone_from(&relation.settings);
    relation.match_id_padding(server, ids).await?;
    let ids = relation.filter_ids(ids);
    // A column that is not unique, such as a quantity, may match every row.
    let sql = format!("{} limit {}", relation.build_fetch_sql(), ids.len());
    let rows = server.query(&sql, &[(&ids, Type::TEXT_ARRAY)]).await?;
    let parse_record = |row: &tokio_postgres::Row| {
        Some((row.try_get(0).ok()?, Bytes::from(row.try_get::<_, String>(3).ok()?)))
    };
    let records = rows.iter().filter_map(parse_record).collect();
    Ok(IdCandidate { name: name.to_owned(), is_unique: false, records })
}
