//! Tests the job's Redis servers and report bucket. Nothing is sent to a webhook or a Pushgateway.

use crate::commands::runner::connections::connect_key_value_store;
use crate::error::{Error, Result};
use crate::job::Job;
use crate::kv::probe::{probe_cache_commands, probe_gate_commands};
use crate::model::diagnosis::{Diagnosis, Level};
use crate::report::run_id;
use crate::storage::Location;
use crate::util::time::Clock;

pub async fn check_services(job: &Job) -> Vec<Diagnosis> {
    let mut diagnoses = Vec::new();
    if let Some(gate) = &job.gate {
        let probe = async {
            probe_gate_commands(&*connect_key_value_store(gate.redis_config()).await?, gate, &job.document)
                .await
        };
        diagnoses.push(diagnose_key_value_store("gate", probe.await));
    }
    if let Some(cache) = &job.cache {
        let probe = async {
            probe_cache_commands(&*connect_key_value_store(cache.redis_config()).await?, cache, &job.document)
                .await
        };
        diagnoses.push(diagnose_key_value_store("cache", probe.await));
    }
    if let Some(store) = job.report.store.as_ref().filter(|store| store.as_directory().is_none()) {
        diagnoses.push(diagnose_bucket(store, job).await);
    }
    diagnoses
}

fn diagnose_key_value_store(section: &'static str, probe_result: Result<()>) -> Diagnosis {
    match probe_result {
        Ok(()) => {
            Diagnosis::ok(section, "Redis accepts every command that a run sends (tested on unused keys)")
        }
        Err(error) if error.is_job() => Diagnosis::from_error(Level::AuditOnly, section, error),
        Err(error) => Diagnosis::warning(section, error.to_string())
            .with_advice("Until Redis answers, a repair leaves its invalidations pending for a later run.")
            .with_key(&format!("{section}.url")),
    }
}

/// Tests each operation of a run on a probe object. Only a failed write is a problem.
async fn diagnose_bucket(location: &Location, job: &Job) -> Diagnosis {
    let probe = format!(".check-{}", run_id::generate(Clock::system().now()));
    let write = async {
        let store = location.join(&job.name).open()?;
        store.write(&probe, "").await.map(|()| store)
    };
    let store = match write.await {
        Ok(store) => store,
        Err(error) => return Diagnosis::from_error(Level::Problem, "report", error).with_key("report.store"),
    };
    let runs = store.download(&probe).await.and(store.list_directories().await);
    let deleted = store.delete(&probe).await;
    let warn = |limitation: &str, error: &Error| {
        let message = format!("a run can store its report in {location}, but cannot {limitation}: {error}");
        Diagnosis::warning("report", message).with_key("report.store")
    };
    let diagnosis = match (runs, &deleted) {
        (Err(error), _) => warn("recheck the open findings of earlier runs, or apply report.keep", &error),
        (_, Err(error)) if job.report.keep.is_some() => warn("apply report.keep", error),
        (Ok(runs), _) => {
            let run_count = runs.len();
            let message =
                format!("{location} can be written, read and listed, and has {run_count} of this job's runs");
            Diagnosis::ok("report", message)
        }
    };
    let note = format!("The empty probe object {} was not deleted.", store.location.join(&probe));
    if deleted.is_ok() { diagnosis } else { diagnosis.with_advice(note) }
}
