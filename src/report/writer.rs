//! Writes the report directory of one run. A command calls [`ReportWriter::create`], then
//! [`ReportWriter::write_findings`] for each batch, and finally [`ReportWriter::publish`].

use std::io;
use std::path::Path;

use itertools::Itertools;
use parking_lot::Mutex;
use tempfile::TempDir;

use super::analysis::aggregate::FindingAggregate;
use super::analysis::causes::find_causes;
use super::config::ReportSettings;
use super::file_names::{FINDINGS_FILE, HTML_FILE, METRICS_FILE, REPORT_FILE, STARTED_FILE, UNFINISHED_FILE};
use super::files::{DirectoryLock, LocalFiles};
use super::format::{html, metrics};
use super::model::{Report, Status};
use super::notify::send_notifications;
use super::{retention, run_id};
use crate::error::{Error, ErrorKind, Result};
use crate::model::finding::Finding;
use crate::storage::{Location, Store};
use crate::util::text::read_text_file;

const LOCATION_ADVICE: &str = "Set --out or report.store to a writable directory.";

pub struct ReportWriter {
    /// The location that is shown to the user and passed to `--from`.
    pub location: Location,
    settings: Option<ReportSettings>,
    /// `STORE/NAME`, if this run is stored there.
    job_store: Option<Store>,
    /// The `--out` location, which an earlier run may have used.
    output_store: Option<Store>,
    /// The stores to which the files are copied at the end.
    copies: Vec<Store>,
    /// Holds the files if no destination is a local directory.
    temp_directory: Mutex<Option<TempDir>>,
    files: Mutex<LocalFiles>,
    aggregate: Mutex<FindingAggregate>,
    /// One id per line.
    unfinished_ids: Mutex<Option<String>>,
}

impl ReportWriter {
    /// The report goes to `out` and to the job's `report.store`, or to `reports/` if neither is set.
    /// Fails if a destination rejects writes, so that the run does not start.
    pub async fn create(
        settings: Option<&ReportSettings>,
        run_id: &str,
        out: Option<&Location>,
    ) -> Result<Self> {
        let stored_job = settings.filter(|settings| out.is_none() || settings.config.store.is_some());
        let open = |location: &Location| {
            location.open().map_err(|error| {
                let is_bucket_advice = error.advice.is_some() && location.as_directory().is_none();
                if is_bucket_advice { error } else { error.with_advice(LOCATION_ADVICE) }
            })
        };
        let job_store = stored_job.map(|settings| open(&settings.get_job_location())).transpose()?;
        let output_store = out.map(open).transpose()?;
        let run_store = job_store.as_ref().map(|store| store.join(run_id));
        let mut copies = Vec::from_iter(output_store.clone().into_iter().chain(run_store));
        let Some(location) = copies.first().map(|store| store.location.clone()) else {
            return Err(Error::usage("the report has no destination").with_advice(LOCATION_ADVICE));
        };
        let local_position = copies.iter().position(|copy| copy.location.as_directory().is_some());
        let local = local_position.map(|position| copies.remove(position));
        if let (Some(settings), Some(now)) = (stored_job, run_id::parse_start_time(run_id)) {
            // Expired reports may fill the volume that this run needs.
            retention::apply_policy(settings, now).await;
        }
        for copy in &copies {
            match prepare_store(copy, run_id, output_store.as_ref().is_some_and(|out| out.is_same_as(copy)))
                .await
            {
                Err(error) if error.is_transient() => {
                    tracing::warn!("the run continues, and will retry the report store when it ends: {error}")
                }
                result => result.map_err(|error| error.with_kind(ErrorKind::Job))?,
            }
        }
        let convert_error = |path: &Path, error: io::Error| {
            Error::usage(format!("cannot write reports to {}: {error}", path.display()))
                .with_advice(LOCATION_ADVICE)
        };
        let (path, temp_directory) = match local.as_ref().and_then(|local| local.location.as_directory()) {
            Some(path) => (path.to_owned(), None),
            None => {
                let directory = TempDir::with_prefix("trueup-report-")
                    .map_err(|error| convert_error(&std::env::temp_dir(), error))?;
                (directory.path().to_owned(), Some(directory))
            }
        };
        let files = LocalFiles::create(&path).map_err(|error| convert_error(&path, error))?;
        Ok(Self {
            location,
            settings: settings.cloned(),
            job_store,
            output_store,
            copies,
            temp_directory: temp_directory.into(),
            files: files.into(),
            aggregate: Mutex::default(),
            unfinished_ids: Mutex::default(),
        })
    }

    pub fn write_findings(&self, findings: &[Finding]) -> Result<()> {
        let (files, aggregate) = (&mut *self.files.lock(), &mut *self.aggregate.lock());
        findings.iter().for_each(|finding| aggregate.add(finding));
        files.append(findings).map_err(|error| build_write_error(&files.path, &error))
    }

    /// Records the ids that a `sync` read and did not process. An earlier run's list is removed only now,
    /// because it may have been this run's input.
    pub async fn set_unfinished_ids(&self, ids: &[String]) {
        if !ids.is_empty() {
            *self.unfinished_ids.lock() = Some(ids.join("\n") + "\n");
        } else if let Some(store) = &self.output_store
            && let Err(error) = store.delete(UNFINISHED_FILE).await
        {
            tracing::warn!("the {UNFINISHED_FILE} of an earlier run was not deleted: {error}");
        }
    }

    /// Adds the likely causes to `report`, writes and uploads the remaining files, sends the notifications, and
    /// applies `report.keep`. If the files cannot be stored, `report` becomes incomplete.
    pub async fn publish(&self, report: &mut Report) -> Result<()> {
        report.causes = find_causes(report, &self.aggregate.lock());
        let store_files = async { self.upload_copies(self.write_files(report)?).await };
        let mut result = Ok(());
        if let Err(error) = store_files.await {
            let first_error =
                report.error.take().map(|text| format!("{}. Then: ", text.trim_end_matches('.')));
            report.error = Some(format!("{}{error}", first_error.unwrap_or_default()));
            (report.status, report.next_command) = (Status::Incomplete, None);
            result = self.write_files(report).map(drop);
        }
        let Some(settings) = &self.settings else { return result };
        let address = self.format_report_address(settings, report);
        send_notifications(&settings.config, report, &self.render_metrics(report), &address).await;
        // An expired report that was kept as the newest verdict can be deleted now.
        if let Some(now) = report.started_at.filter(|_| self.job_store.is_some() && report.has_full_verdict())
        {
            retention::apply_policy(settings, now).await;
        }
        result
    }

    fn render_metrics(&self, report: &Report) -> String {
        metrics::render(report, self.settings.as_ref().map(|settings| settings.run_interval))
    }

    /// Returns the URL or location at which the reader of a notification can find the report.
    fn format_report_address(&self, settings: &ReportSettings, report: &Report) -> String {
        match (&self.job_store, &settings.config.link) {
            (Some(_), Some(link)) => {
                format!("{}/{}/{}/{HTML_FILE}", link.trim_end_matches('/'), settings.job_name, report.run_id)
            }
            (Some(store), None) => store.location.join(&report.run_id).to_string(),
            (None, _) => self.location.to_string(),
        }
    }

    /// Returns the name and content of each file other than the findings, in write order.
    fn write_files(&self, report: &Report) -> Result<Vec<(&'static str, String)>> {
        let files = self.files.lock();
        let write = || {
            let page = html::run::render(report, &self.aggregate.lock()).map_err(io::Error::other)?;
            let json = serde_json::to_string_pretty(report)? + "\n";
            let lock = DirectoryLock::acquire(&files.path);
            let previous_metrics = read_text_file(&files.path.join(METRICS_FILE)).unwrap_or_default();
            let metrics =
                metrics::merge_previous_verdict(&self.render_metrics(report), &previous_metrics, report);
            let mut contents =
                Vec::from_iter(self.unfinished_ids.lock().clone().map(|ids| (UNFINISHED_FILE, ids)));
            contents.extend([(HTML_FILE, page), (METRICS_FILE, metrics), (REPORT_FILE, json)]);
            files.finish(&lock, &contents).map(|()| contents)
        };
        write().map_err(|error| build_write_error(&files.path, &error))
    }

    /// Reopens no file by its path, because another run may share the directory.
    async fn upload_copies(&self, contents: Vec<(&str, String)>) -> Result<()> {
        let path = self.files.lock().path.clone();
        let upload = async {
            for copy in &self.copies {
                let findings =
                    self.files.lock().open_findings().map_err(|error| build_write_error(&path, &error))?;
                for (name, file) in findings {
                    copy.upload(name, file).await?;
                }
                for (name, content) in &contents {
                    copy.write(name, content.clone()).await?;
                }
            }
            Ok(())
        };
        upload.await.map_err(|error: Error| {
            let _ = self.temp_directory.lock().take().map(TempDir::keep);
            // No final period, which could be copied as part of the path.
            let local_copy = format!("The report is only in {}", path.display());
            Error::failed(error.cause).with_advice(error.advice.into_iter().chain([local_copy]).join(" "))
        })
    }
}

/// Tests the write permission, and deletes the verdict of an earlier run if `may_be_in_use`.
async fn prepare_store(store: &Store, run_id: &str, may_be_in_use: bool) -> Result<()> {
    // A read error is ignored, because a role without read permission can still write to a new prefix.
    if may_be_in_use && matches!(store.download(REPORT_FILE).await, Ok(Some(_))) {
        store.delete(REPORT_FILE).await?;
        store.delete(HTML_FILE).await?;
    }
    match store.location.as_directory() {
        Some(_) => store.write(FINDINGS_FILE, "").await,
        None => store.write(STARTED_FILE, format!("{run_id}\n")).await,
    }
}

fn build_write_error(path: &Path, error: &io::Error) -> Error {
    Error::failed(format!("cannot write the report in {}: {error}", path.display()))
        .with_advice("Check the directory's free space and permissions.")
}
