//! Generated indexers: `init` drafts a job for each, and `repair` runs on that draft unedited.
//!
//! Each document that the repair touches must be exactly what the indexer would write.
//! `TRUEUP_INDEXERS=0..500` gives the seeds.

use std::collections::BTreeMap;

use chrono::{DateTime, DurationRound, TimeDelta, Utc};
use fastrand::Rng;
use rayon::prelude::*;
use serde_json::{Map, Value, json};

use super::read_time;
use crate::common::{RunningProcess, create_command, run_in_directory};
use crate::support::{TestEnvironment, get_server_url, search};

const COLUMNS: &str = "id int primary key, title text, body text, price numeric(8, 2), stock int, status text, \
                       is_visible bool, note text, tags jsonb, owner jsonb, deleted_at timestamptz, \
                       created_at timestamptz, updated_at timestamptz";
const WORDS: [&str; 8] = ["Red", "Oak", "Table", "Lamp", "Small", "Chair", "Glass", "Steel"];

type Row = Map<String, Value>;
type Step = Box<dyn Fn(&mut Row)>;

fn generate_row(id: u32, updated_at: DateTime<Utc>, rng: &mut Rng) -> Value {
    let mut words = |count| Vec::from_iter((0..count).map(|_| WORDS[rng.usize(..WORDS.len())]));
    let (title, body, tags) = (words(3).join(" "), words(8).join(" "), words(id as usize % 4));
    json!({
        "id": id, "title": title, "body": format!("<p>{body}</p>"), "tags": tags,
        "price": f64::from(rng.u32(100..99_999)) / 100.0,
        "stock": if id % 9 == 4 { 0 } else { rng.u32(1..500) },
        "status": if id % 8 == 3 { "draft" } else { "live" },
        "is_visible": id % 10 != 6,
        "note": (rng.u8(..4) == 0).then(|| format!("Note {id}")),
        "owner": {"name": format!("Owner {}", rng.u8(..)), "rank": rng.u8(..5)},
        "deleted_at": (id % 11 == 2).then_some(updated_at),
        "created_at": DateTime::from_timestamp(1_700_000_000 + i64::from(id) * 4_001, 0),
        "updated_at": updated_at,
    })
}

/// Filters rows, and renames, reformats, adds and drops fields.
struct Indexer {
    includes: fn(&Row) -> bool,
    steps: Vec<(&'static str, Step)>,
}

impl Indexer {
    fn generate(rng: &mut Rng) -> Self {
        let filters: [fn(&Row) -> bool; 5] = [
            |row| row["deleted_at"].is_null(),
            |row| row["status"] == "live",
            |row| row["is_visible"] == true,
            |row| row["stock"] != 0,
            |row| row["deleted_at"].is_null() && row["status"] != "draft",
        ];
        let includes = filters.get(rng.usize(..12)).copied().unwrap_or(|_| true);
        let mut steps = Vec::from_iter(list_steps().into_iter().filter(|_| rng.u8(..14) == 0));
        let time_formats: [fn(DateTime<Utc>) -> Value; 5] = [
            |time| time.timestamp_millis().into(),
            |time| time.timestamp().into(),
            |time| time.format("%FT%T%.3fZ").to_string().into(),
            |time| {
                time.duration_round(TimeDelta::milliseconds(1))
                    .unwrap()
                    .format("%FT%T%.3f+00:00")
                    .to_string()
                    .into()
            },
            |time| time.format("%FT%T%.9fZ").to_string().into(),
        ];
        if let Some(&format_time) = time_formats.get(rng.usize(..8)) {
            let reformat_times = move |row: &mut Row| {
                for (_, time) in
                    row.iter_mut().filter(|(name, time)| name.ends_with("_at") && time.is_string())
                {
                    *time = format_time(read_time(time));
                }
            };
            steps.push(("reformat times", Box::new(reformat_times)));
        }
        Self { includes, steps }
    }

    fn build_document(&self, row: &Row) -> Option<Value> {
        let mut document = row.clone();
        self.steps.iter().for_each(|(_, step)| step(&mut document));
        (self.includes)(row).then_some(document.into())
    }
}

fn list_steps() -> Vec<(&'static str, Step)> {
    let reformat = |name: &'static str, convert: fn(&Value) -> Value| -> Step {
        Box::new(move |row| row[name] = convert(&row[name]))
    };
    let add = |name: &'static str, compute: fn(&Row) -> Value| -> Step {
        Box::new(move |row| drop(row.insert(name.to_owned(), compute(row))))
    };
    let rename = |old: &'static str, new: &'static str| -> Step {
        Box::new(move |row| {
            row.remove(old).into_iter().for_each(|value| drop(row.insert(new.to_owned(), value)))
        })
    };
    let remove = |name: &'static str| -> Step { Box::new(move |row| drop(row.remove(name))) };
    vec![
        ("add a constant", add("kind", |_| "Product".into())),
        (
            "add a slug",
            add("slug", |row| row["title"].as_str().unwrap().to_lowercase().replace(' ', "-").into()),
        ),
        ("add a flag", add("in_stock", |row| (row["stock"] != 0).into())),
        ("add a count", add("tag_count", |row| row["tags"].as_array().unwrap().len().into())),
        (
            "add a vector",
            add("vector", |row| json!([0.5, row["body"].as_str().unwrap().len() as f64 / 64.0])),
        ),
        ("add a copy", add("heading", |row| row["title"].clone())),
        ("lower the title", reformat("title", |title| title.as_str().unwrap().to_lowercase().into())),
        (
            "strip markup",
            reformat("body", |body| body.as_str().unwrap().replace("<p>", "").replace("</p>", "").into()),
        ),
        (
            "price in cents",
            reformat("price", |price| ((price.as_f64().unwrap() * 100.0).round() as u64).into()),
        ),
        ("stock as text", reformat("stock", |stock| stock.to_string().into())),
        (
            "sort the tags",
            reformat("tags", |tags| {
                let mut tags = Vec::from_iter(tags.as_array().unwrap().iter().filter_map(Value::as_str));
                tags.sort_unstable();
                tags.into()
            }),
        ),
        ("empty text for null", reformat("note", |note| note.as_str().unwrap_or_default().into())),
        ("drop an inner field", reformat("owner", |owner| json!({"name": owner["name"]}))),
        ("rename the title", rename("title", "name")),
        ("rename the note", rename("note", "remark")),
        ("rename the flag", rename("is_visible", "isVisible")),
        ("drop the id", remove("id")),
        ("drop the body", remove("body")),
        ("drop the status", remove("status")),
        ("drop the deletion time", remove("deleted_at")),
        ("drop the update time", remove("updated_at")),
        ("drop nulls", Box::new(|row| row.retain(|_, value| !value.is_null()))),
        ("drop empty arrays", Box::new(|row| row.retain(|_, value| *value != json!([])))),
    ]
}

fn upsert_rows(env: &TestEnvironment, rows: Vec<Value>) {
    let rows = format!("jsonb_populate_recordset(null::{{name}}, $json${}$json$)", Value::from(rows));
    env.execute_sql(&format!(
        "delete from {{name}} where id in (select id from {rows}); insert into {{name}} select * from {rows}"
    ));
}

/// What the indexer would have written by now, by id.
fn build_documents(env: &TestEnvironment, indexer: &Indexer) -> BTreeMap<String, Value> {
    let rows = env.query("select id::text, row_to_json(t)::text from {name} t");
    let build = |row: &postgres::Row| {
        Some((row.get(0), indexer.build_document(&serde_json::from_str(row.get(1)).unwrap())?))
    };
    rows.iter().filter_map(build).collect()
}

/// Each copy's sequence number and body, by id.
fn read_copies(env: &TestEnvironment) -> BTreeMap<String, (Value, Value)> {
    search::send_json("POST", &format!("{}/_refresh", env.name), &Value::Null);
    let reply = search::get_json(&format!("{}/_search?size=1000&seq_no_primary_term=true", env.name));
    let read = |hit: &Value| {
        (hit["_id"].as_str().unwrap().to_owned(), (hit["_seq_no"].clone(), hit["_source"].clone()))
    };
    reply["hits"]["hits"].as_array().unwrap().iter().map(read).collect()
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Repaired,
    PartlyRefused,
    Refused,
    Corrupted(String),
}

fn run_indexer(seed: u64) -> Outcome {
    let rng = &mut Rng::with_seed(seed);
    let (indexer, row_count) = (Indexer::generate(rng), rng.u32(80..160));
    let env = TestEnvironment::with_index(json!({"settings": {"number_of_shards": 1}}));
    env.execute_sql(&format!("drop table {{name}}; create table {{name}} ({COLUMNS})"));
    let generate_rows = |ids: Vec<u32>, seconds: i64, rng: &mut Rng| {
        let generate = |id| {
            let time = DateTime::from_timestamp(
                seconds + rng.i64(..0).rem_euclid(1_000_000),
                rng.u32(..1_000_000) * 1_000,
            );
            generate_row(id, time.unwrap(), rng)
        };
        upsert_rows(&env, ids.into_iter().map(generate).collect());
    };
    generate_rows((1..=row_count).collect(), 1_770_000_000, rng);
    let documents = build_documents(&env, &indexer);
    search::send_bulk(
        &env.get_index_name(1),
        documents.iter().map(|(id, document)| (json!({"_id": id}), document.to_string())),
    );
    // The indexer misses three updates, two inserts and a delete.
    let mut ids = rng.choose_multiple(2..=row_count, 3);
    ids.extend([row_count + 1, row_count + 2]);
    generate_rows(ids, 1_772_000_000, rng);
    env.execute_sql("delete from {name} where id = 1");

    let (before, expected) = (read_copies(&env), build_documents(&env, &indexer));
    let settings = "--set index.versioning=internal --set compare.settle=0s --set repair.orphans=delete";
    let (source, index) = (get_server_url("TRUEUP_TEST_POSTGRES"), search::get_url());
    let init =
        format!("init --source {source} --index {index} --alias {} {settings} --out draft.toml", env.name);
    run_in_directory(env.directory.path(), &init).assert_exit_code(0);
    let mut repair = create_command(env.directory.path());
    repair.args(["repair", "draft.toml", "--depth", "full", "--allow-writes", "1000", "--out", "out"]);
    let output = RunningProcess::start(repair, env.directory.path().join("out"), b"").wait();
    assert!(matches!(output.exit_code, Some(0 | 1)), "seed {seed}: {}", output.format_output());

    let after = read_copies(&env);
    let get_body = |id: &str| after.get(id).map(|(_, body)| body);
    let touched =
        Vec::from_iter(before.keys().chain(after.keys()).filter(|id| before.get(*id) != after.get(*id)));
    if let Some(id) = touched.iter().find(|id| get_body(id) != expected.get(**id)) {
        let steps = Vec::from_iter(indexer.steps.iter().map(|(name, _)| name));
        let draft = std::fs::read_to_string(env.directory.path().join("draft.toml")).unwrap();
        let (written, expected) = (json!(get_body(id)), json!(expected.get(*id)));
        return Outcome::Corrupted(format!(
            "seed {seed}, {steps:?}: {id} is {written}, and not {expected}\n{draft}"
        ));
    }
    let is_repaired =
        after.len() == expected.len() && expected.iter().all(|(id, body)| get_body(id) == Some(body));
    match (is_repaired, touched.iter().any(|id| after.contains_key(*id))) {
        (true, _) => Outcome::Repaired,
        (false, has_written) => {
            assert!(
                output.get_field("outcomes.refused") != 0,
                "seed {seed} left drift and refused nothing: {}",
                output.format_output()
            );
            if has_written { Outcome::PartlyRefused } else { Outcome::Refused }
        }
    }
}

#[test]
fn no_draft_corrupts_the_documents_of_a_generated_indexer() {
    let range = std::env::var("TRUEUP_INDEXERS").unwrap_or("0..12".to_owned());
    let (start, end) = range.split_once("..").expect("TRUEUP_INDEXERS must be a range such as 0..500");
    let outcomes: Vec<_> =
        (start.parse::<u64>().unwrap()..end.parse().unwrap()).into_par_iter().map(run_indexer).collect();
    let corruptions = Vec::from_iter(outcomes.iter().filter_map(|outcome| match outcome {
        Outcome::Corrupted(description) => Some(description.as_str()),
        _ => None,
    }));
    let [repaired, partly_refused, refused] = [Outcome::Repaired, Outcome::PartlyRefused, Outcome::Refused]
        .map(|expected| outcomes.iter().filter(|outcome| **outcome == expected).count());
    println!(
        "indexers {range}: {repaired} repaired, {partly_refused} partly refused, {refused} refused, {} harmed",
        corruptions.len()
    );
    assert!(corruptions.is_empty(), "{}", corruptions.join("\n"));
    assert!(
        repaired * 5 >= outcomes.len(),
        "only {repaired} were repaired, so the absence of corruption proves nothing"
    );
}
