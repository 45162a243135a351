//! The chart of findings by the time of their source change.

use itertools::Itertools;

use super::chart::{Column, Columns, Segment, Tick, Unit};
use super::values::{format_minute, format_number};
use crate::report::analysis::aggregate::{KindCounts, Timeline, get_next_step_millis};
use crate::report::analysis::causes::LAGGING_KINDS;
use crate::report::model::{Pattern, Report};
use crate::report::units::format_duration;
use crate::util::time::Timestamp;

const MAX_COLUMNS: i64 = 120;
const MAX_TICKS: i64 = 7;
const DAY_MILLIS: i64 = 86_400_000;

/// Returns `None` if no finding has a change time.
pub fn build_chart(report: &Report, timeline: &Timeline) -> Option<Columns> {
    let timed_count: u64 = timeline.buckets().map(|bucket| bucket.counts.total()).sum();
    let find_bucket = |rank: u64| {
        let mut cumulative_count = 0;
        timeline.buckets().find(|bucket| {
            cumulative_count += bucket.counts.total();
            cumulative_count > rank
        })
    };
    // The range omits 2% at each end, so that outliers do not compress the other findings into one column.
    let (first, last) =
        (find_bucket(timed_count / 50)?.first, find_bucket(timed_count - 1 - timed_count / 50)?.last);
    let end = report.finished_at.map_or(last, |finished| finished.max(last)).0.min(last.0.saturating_mul(2));
    let is_cause =
        report.causes.iter().any(|cause| matches!(cause.pattern, Pattern::Outage | Pattern::Backlog));
    let burst = timeline.find_burst(&LAGGING_KINDS).filter(|_| is_cause);
    let start = match burst {
        Some(burst) => {
            burst.first.0 - (end - burst.first.0).max(2 * burst.get_duration_millis()).max(600_000)
        }
        None => first.0 - (end - first.0) / 20,
    };
    let width = get_next_step_millis((end - start) / MAX_COLUMNS).max(timeline.bucket_millis);
    let end = (end / width + 1) * width;
    let start = (start.div_euclid(width) * width).min(end - 12 * width);

    let mut sums = vec![KindCounts::default(); ((end - start) / width) as usize];
    for bucket in timeline.buckets().filter(|bucket| (start..end).contains(&bucket.first.0)) {
        sums[((bucket.first.0 - start) / width) as usize] += bucket.counts;
    }
    let shown_count: u64 = sums.iter().map(KindCounts::total).sum();
    let columns = sums.into_iter().zip(0..).map(|(counts, position)| {
        let from = start + position * width;
        let kinds = counts.iter_nonzero().map(|(kind, number)| format!("\n{} {kind}", format_number(number)));
        Column {
            tooltip: format_minute(Some(Timestamp(from))) + &String::from_iter(kinds),
            segments: Segment::list_by_kind(counts),
            is_marked: burst.is_some_and(|burst| burst.first.0 < from + width && from <= burst.last.0),
        }
    });
    let mut chart = Columns::new(
        "By the time of the source change",
        Unit::Documents,
        columns.collect(),
        build_ticks(start, end),
    );
    let omitted = [
        (timed_count - shown_count, "changed outside this range"),
        (report.count_findings().saturating_sub(timed_count), "with no change time"),
    ];
    let omitted = omitted.iter().filter(|(number, _)| *number > 0);
    let omitted =
        omitted.map(|(number, reason)| format!("{} {reason}", format_number(number))).join(", and ");
    chart.footnote = format!(
        "From {} to this run. Each column is {}.",
        format_minute(Some(Timestamp(start))),
        format_duration(width as f64 / 1e3)
    );
    if !omitted.is_empty() {
        chart.footnote += &format!(" Not shown: {omitted}.");
    }
    Some(chart)
}

fn build_ticks(start: i64, end: i64) -> Vec<Tick> {
    let min_step = (end - start) / MAX_TICKS;
    // Above one day, the round steps are too far apart for axis labels.
    let step = if min_step < DAY_MILLIS {
        get_next_step_millis(min_step)
    } else {
        (min_step / DAY_MILLIS + 1) * DAY_MILLIS
    };
    let times = (start.div_euclid(step) + 1..=end / step).map(|number| number * step);
    let tick = |time: i64| {
        let pattern = match step {
            ..60_000 => "%H:%M:%S",
            _ if step >= 60 * DAY_MILLIS => "%b %Y",
            _ if time % DAY_MILLIS == 0 => "%b %-d",
            _ => "%H:%M",
        };
        let percent = 100.0 * (time - start) as f64 / (end - start) as f64;
        Some(Tick { percent, label: Timestamp(time).format(pattern)? })
            .filter(|_| (3.0..97.0).contains(&percent))
    };
    times.filter_map(tick).collect()
}
