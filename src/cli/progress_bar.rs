//! Shows the progress of a run, as progress bars or as log lines.

use std::convert::Infallible;
use std::time::Duration;

use indicatif::{HumanCount, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use itertools::Itertools;
use tokio::time::Instant;

use crate::util::progress::{Gauge, Phase, Progress};

const REDRAW_INTERVAL: Duration = Duration::from_millis(100);
/// The interval between two log lines about the same phase.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// Runs until it is dropped. Draws on `display`, or logs if that is `None`.
pub async fn show_progress(progress: &Progress, display: Option<&MultiProgress>) -> Infallible {
    let mut bars = Vec::<ProgressBar>::new();
    let (mut logged_phase, mut logged_at) = (Phase::Connect, Instant::now());
    loop {
        tokio::time::sleep(REDRAW_INTERVAL).await;
        let phase = *progress.phase.lock();
        let gauges = list_gauges(phase, progress);
        if let Some(display) = display {
            bars.resize_with(gauges.len(), || {
                display.add(ProgressBar::no_length().with_finish(ProgressFinish::AndClear))
            });
            bars.iter().zip(gauges).for_each(|(bar, (label, gauge))| draw_bar(bar, label, gauge));
        } else if phase != logged_phase || logged_at.elapsed() >= LOG_INTERVAL {
            (logged_phase, logged_at) = (phase, Instant::now());
            let line = gauges.into_iter().map(|(label, gauge)| format_gauge(label, gauge)).join("; ");
            tracing::info!("{line}");
        }
    }
}

/// Returns the label and the gauge of each activity in `phase`.
fn list_gauges(phase: Phase, progress: &Progress) -> Vec<(&'static str, &Gauge)> {
    let label = match phase {
        Phase::Scan => {
            return vec![("scanning the source", &progress.source), ("scanning the index", &progress.index)];
        }
        Phase::Load => return vec![("loading the new index", &progress.source)],
        Phase::Connect => "connecting",
        Phase::Lease => "acquiring the lease",
        Phase::Count => "counting",
        Phase::Join => "joining",
        Phase::Sample => "hashing the sample",
        Phase::Lookup => "looking up ids",
        Phase::Settle => "waiting for the indexer (compare.settle)",
        Phase::Confirm => "rechecking drift candidates",
        Phase::Guards => "checking the guards",
        Phase::Repair => "repairing",
        Phase::Sync => "syncing",
        Phase::Restore => "restoring the index settings",
        Phase::Carry => "copying ignored fields",
        Phase::Swap => "moving the alias",
    };
    vec![(label, &progress.ids)]
}

fn format_gauge(label: &str, gauge: &Gauge) -> String {
    match gauge.read() {
        (0, 0) => label.to_owned(),
        (done, total) if total >= done => format!("{label}: {} of {}", HumanCount(done), HumanCount(total)),
        (done, _) => format!("{label}: {}", HumanCount(done)),
    }
}

fn draw_bar(bar: &ProgressBar, label: &'static str, gauge: &Gauge) {
    let (done, total) = gauge.read();
    let template = match (done, total) {
        (0, 0) => "{spinner} {msg}",
        _ if total >= done => "{spinner} {msg:20} {bar:30.cyan/dim} {human_pos} of {human_len}",
        _ => "{spinner} {msg:20} {human_pos}",
    };
    bar.set_style(ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()));
    bar.update(|state| {
        state.set_len(total);
        state.set_pos(done);
    });
    bar.set_message(label);
    bar.tick();
}
