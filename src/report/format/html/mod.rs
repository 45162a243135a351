//! Self-contained HTML pages that make no network request. The charts are plain HTML, so they need no
//! script and their text is legible at any width.

mod chart;
pub mod history;
pub(crate) mod run;
mod timeline;
mod values;
