//! Runs the stand-in for a script: prints one line of JSON when ready, then serves until its
//! standard input closes or a signal ends it.

use std::error::Error;
use std::fs::File;
use std::io::{self, BufReader};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use couchbase_standin::{Options, PASSWORD, StandIn, USERNAME};
use serde_json::json;

const USAGE: &str = "usage: couchbase-standin [--bucket B] [--load FILE.ndjson] \
    [--index covering|primary|none] [--field PATH]... [--delay-ms N] [--tls DIR]";

#[derive(Default)]
enum IndexKind {
    #[default]
    Covering,
    Primary,
    None,
}

#[derive(Default)]
struct Arguments {
    options: Options,
    load: Option<PathBuf>,
    index: IndexKind,
    fields: Vec<String>,
    tls: Option<PathBuf>,
}

fn main() -> ExitCode {
    let Some(arguments) = parse_arguments(std::env::args().skip(1)) else {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    };
    match serve(arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("couchbase-standin: {error}");
            ExitCode::FAILURE
        }
    }
}

fn parse_arguments(mut words: impl Iterator<Item = String>) -> Option<Arguments> {
    let mut arguments = Arguments::default();
    while let Some(flag) = words.next() {
        match (flag.as_str(), words.next()?.as_str()) {
            ("--bucket", name) => arguments.options.bucket = name.into(),
            ("--load", path) => arguments.load = Some(path.into()),
            ("--index", "covering") => arguments.index = IndexKind::Covering,
            ("--index", "primary") => arguments.index = IndexKind::Primary,
            ("--index", "none") => arguments.index = IndexKind::None,
            ("--field", path) => arguments.fields.push(path.into()),
            ("--delay-ms", ms) => arguments.options.delay = Duration::from_millis(ms.parse().ok()?),
            ("--tls", directory) => arguments.tls = Some(directory.into()),
            _ => return None,
        }
    }
    Some(arguments)
}

fn serve(arguments: Arguments) -> Result<(), Box<dyn Error>> {
    let server = StandIn::start(arguments.options)?;
    let collection = server.default_collection();
    let fields: Vec<&str> = arguments.fields.iter().map(String::as_str).collect();
    match arguments.index {
        IndexKind::Covering => collection.create_covering_index(&fields),
        IndexKind::Primary => collection.create_primary_index(),
        IndexKind::None => {}
    }
    if let Some(path) = &arguments.load {
        File::open(path)
            .and_then(|file| collection.load(BufReader::new(file)))
            .map_err(|error| format!("{}: {error}", path.display()))?;
    }

    let mut ready = json!({
        "connection_string": server.connection_string(),
        "username": USERNAME,
        "password": PASSWORD,
        "bucket": collection.path()[0],
        "http_url": server.http_url(),
    });
    if let Some(directory) = &arguments.tls {
        server
            .certificates()
            .write_to(directory)
            .map_err(|error| format!("{}: {error}", directory.display()))?;
        ready["tls_connection_string"] = json!(server.tls_connection_string());
    }
    println!("{ready}");
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}
