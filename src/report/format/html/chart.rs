//! The data of the charts that `templates/macros.html` renders.

use itertools::Itertools;

use crate::report::analysis::aggregate::KindCounts;

/// A segment of a bar, colored by its CSS class.
pub struct Segment {
    pub class: String,
    pub size: f64,
}

impl Segment {
    pub fn list_by_kind(counts: KindCounts) -> Vec<Self> {
        counts
            .iter_nonzero()
            .map(|(kind, count)| Self { class: kind.to_string(), size: count as f64 })
            .collect()
    }
}

/// A horizontal bar. A click on it filters the table by `kinds` and `search`.
#[derive(Default)]
pub struct Bar {
    pub label: String,
    pub note: &'static str,
    pub counts: KindCounts,
    pub kinds: String,
    pub search: String,
}

pub struct Bars {
    pub title: &'static str,
    pub bars: Vec<Bar>,
    pub footnote: String,
}

impl Bars {
    pub fn format_width_percent(&self, bar: &Bar) -> String {
        let longest = self.bars.iter().map(|bar| bar.counts.total()).max().unwrap_or(0).max(1);
        format!("{:.1}", 100.0 * bar.counts.total() as f64 / longest as f64)
    }
}

#[derive(Default)]
pub struct Column {
    pub tooltip: String,
    pub segments: Vec<Segment>,
    /// Whether the column has a shaded background.
    pub is_marked: bool,
}

impl Column {
    fn sum_sizes(&self) -> f64 {
        self.segments.iter().map(|segment| segment.size).sum()
    }
}

/// A label on the horizontal axis.
pub struct Tick {
    pub percent: f64,
    pub label: String,
}

pub struct Columns {
    pub title: &'static str,
    pub columns: Vec<Column>,
    pub ticks: Vec<Tick>,
    /// The classes in use, each with its label.
    pub legend: Vec<(String, String)>,
    pub footnote: String,
    scale_maximum: f64,
    /// The labels at the top and the middle of the scale.
    pub scale: [String; 2],
}

pub enum Unit {
    Documents,
    Seconds,
}

impl Columns {
    pub fn new(title: &'static str, unit: Unit, columns: Vec<Column>, ticks: Vec<Tick>) -> Self {
        let tallest = columns.iter().map(Column::sum_sizes).fold(0.0, f64::max);
        let (size, suffix) = match unit {
            Unit::Documents => [(1e9, "B"), (1e6, "M"), (1e3, "k")]
                .into_iter()
                .find(|(size, _)| tallest >= 2.0 * size)
                .unwrap_or((1.0, "")),
            Unit::Seconds => [(86_400.0, " d"), (3_600.0, " h"), (60.0, " min")]
                .into_iter()
                .find(|(size, _)| tallest >= 2.0 * size)
                .unwrap_or((1.0, " s")),
        };
        let half = round_up(tallest / size / 2.0);
        let scale = [2.0 * half, half].map(|value| format!("{value}{suffix}"));
        let classes = columns.iter().flat_map(|column| &column.segments).map(|segment| &segment.class);
        let legend =
            classes.unique().sorted().map(|class| (class.clone(), class.replace('_', " "))).collect();
        Self {
            title,
            columns,
            ticks,
            legend,
            footnote: String::new(),
            scale_maximum: 2.0 * half * size,
            scale,
        }
    }

    pub fn format_height_percent(&self, column: &Column) -> String {
        format!("{:.1}", 100.0 * column.sum_sizes() / self.scale_maximum)
    }
}

/// Returns the smallest round integer that is at least `value`.
fn round_up(value: f64) -> f64 {
    let power = 10_f64.powf(value.max(1.0).log10().floor());
    let round = [1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 6.0, 8.0].into_iter().map(|digit| digit * power);
    round.filter(|round| round.fract() == 0.0).find(|&round| round >= value).unwrap_or(10.0 * power)
}
