//! Deletes a job's expired reports, and no other files.

use object_store::ObjectStoreExt;

use super::config::ReportSettings;
use super::file_names::{FINDINGS_FILE, REPORT_FILES, STARTED_FILE};
use super::reader::read_report;
use super::run_id;
use crate::error::Result;
use crate::storage::Store;
use crate::util::time::Timestamp;

/// Applies `report.keep`. A failure is logged as a warning.
pub async fn apply_policy(settings: &ReportSettings, now: Timestamp) {
    let Some(keep) = settings.config.keep else { return };
    let cutoff = Timestamp(now.0.saturating_sub_unsigned(keep.as_millis() as u64));
    match delete_expired_reports(settings, cutoff).await {
        Ok(0) => {}
        Ok(count) => tracing::info!("report.keep: deleted {count} of the reports that ended before {cutoff}"),
        Err(error) => tracing::warn!("report.keep: the expired reports were not deleted: {error}"),
    }
}

/// Deletes the job's reports that ended before `cutoff`, except the newest report and the newest verdict on the
/// whole alias. A job that keeps failing therefore keeps its last successful report.
async fn delete_expired_reports(settings: &ReportSettings, cutoff: Timestamp) -> Result<u64> {
    let job_store = settings.get_job_location().open()?;
    let is_old = |name: &str| run_id::parse_start_time(name).is_some_and(|started| started < cutoff);
    let mut names = job_store.list_directories().await?;
    names.retain(|name| run_id::parse_start_time(name).is_some());
    if !names.iter().any(|name| is_old(name)) {
        return Ok(0);
    }
    let (mut deleted_count, mut has_kept_report, mut has_kept_verdict) = (0, false, false);
    for name in names.iter().rev() {
        let store = job_store.join(name);
        if has_kept_verdict && !is_old(name)
            || store.location.as_directory().is_some_and(|path| path.is_symlink())
        {
            continue;
        }
        let has_expired = match read_report(&store).await {
            Ok(Some(report)) if report.name == settings.job_name && report.run_id == *name => {
                let is_newest = !has_kept_report || !has_kept_verdict && report.has_full_verdict();
                (has_kept_report, has_kept_verdict) = (true, has_kept_verdict || report.has_full_verdict());
                !is_newest && report.finished_at.is_some_and(|end| end < cutoff)
            }
            // The run was killed, or is still in progress.
            Ok(None) => is_old(name) && get_last_write_time(&store).await.is_some_and(|time| time < cutoff),
            _ => false,
        };
        if has_expired && is_old(name) {
            delete_report(&store).await?;
            deleted_count += 1;
        }
    }
    Ok(deleted_count)
}

/// Deletes only the file names that trueup writes, so any other file in `store` stays.
pub async fn delete_report(store: &Store) -> Result<()> {
    // `report.json` is deleted first, so that a partly deleted report never appears complete.
    for file in REPORT_FILES.into_iter().rev().chain([STARTED_FILE]) {
        store.delete(file).await?;
    }
    // This fails if the directory is not empty.
    let _ = store.location.as_directory().map(std::fs::remove_dir);
    Ok(())
}

async fn get_last_write_time(store: &Store) -> Option<Timestamp> {
    for name in [FINDINGS_FILE, STARTED_FILE] {
        if let Ok(file) = store.objects.head(&store.get_key(name)).await {
            return Some(Timestamp(file.last_modified.timestamp_millis()));
        }
    }
    None
}
