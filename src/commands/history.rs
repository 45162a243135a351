//! `history`: reads the stored runs, and writes the history page.

use super::blocking::run_blocking;
use crate::engine::shutdown::Shutdown;
use crate::error::{Error, Result};
use crate::report::analysis::history::History;
use crate::report::format::html;
use crate::storage::Location;

const PAGE_FILE: &str = "history.html";

pub struct HistoryResult {
    /// One per job.
    pub histories: Vec<History>,
    /// A failure to write to the default directory does not fail the command, which needs only read access.
    pub page_location: Result<Location>,
}

/// `location` contains the runs of one job, or one subdirectory per job. The page is written to
/// `output_location`, or by default to the directory of the runs.
pub async fn build_history(
    location: Location,
    max_run_count: usize,
    output_location: Option<Location>,
    shutdown: &Shutdown,
) -> Result<HistoryResult> {
    run_blocking(shutdown, async move || {
        let (histories, run_store) = History::read(location.open()?, max_run_count).await?;
        let output_store = output_location.as_ref().map_or_else(|| Ok(run_store.clone()), Location::open)?;
        let page =
            html::history::render(&histories, output_store.is_same_as(&run_store)).map_err(|error| {
                Error::failed(format!("cannot render {PAGE_FILE}: {error}"))
                    .with_advice("This is a bug in trueup. Report it.")
            })?;
        let page_location = match output_store.write(PAGE_FILE, page).await {
            Err(error) if output_location.is_some() => return Err(error),
            result => result.map(|()| output_store.location.join(PAGE_FILE)),
        };
        Ok(HistoryResult { histories, page_location })
    })
    .await
}
