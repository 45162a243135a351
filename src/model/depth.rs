//! How much of each document a run compares.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr, VariantArray};

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    IntoStaticStr,
    VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Depth {
    /// Only the document counts.
    Counts,
    /// Every id and its stamp.
    Stamps,
    /// Also the content of a rotating sample of the documents.
    #[default]
    Sample,
    /// Also the content of every document.
    Full,
}
