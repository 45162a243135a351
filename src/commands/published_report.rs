//! The result of a command that writes a report.

use crate::error::Error;
use crate::report::Report;
use crate::report::writer::ReportWriter;
use crate::storage::Location;

pub struct PublishedReport {
    pub report: Report,
    /// The report's directory.
    pub location: Location,
    /// Why the report could not be written or uploaded.
    pub publish_error: Option<Error>,
}

impl PublishedReport {
    pub(super) async fn publish(mut report: Report, writer: &ReportWriter) -> Self {
        let publish_error = writer.publish(&mut report).await.err();
        Self { report, location: writer.location.clone(), publish_error }
    }
}
