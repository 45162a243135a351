//! The stored form of a refusal, and the conversion between a guard override and its command-line flag.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::model::refusal::{Guard, GuardOverride, Refusal};
use crate::util::text::quote_shell_word;

/// An element of `refusals` in `report.json`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RefusalRecord {
    pub guard: Guard,
    /// The cause, followed by the advice.
    pub cause: String,
    /// Stored as the text of its flag. A flag that this version does not know is read as `None`.
    #[serde(
        rename = "lifted_by",
        default,
        serialize_with = "serialize_flag",
        deserialize_with = "deserialize_flag"
    )]
    pub guard_override: Option<GuardOverride>,
}

impl From<&Refusal> for RefusalRecord {
    fn from(refusal: &Refusal) -> Self {
        Self {
            guard: refusal.guard,
            cause: refusal.to_string(),
            guard_override: refusal.guard_override.clone(),
        }
    }
}

/// Returns the flag and its value, quoted for a shell.
pub fn format_flag(guard_override: &GuardOverride) -> String {
    match guard_override {
        GuardOverride::TrustJob => "--trust-job".to_owned(),
        GuardOverride::TrustField(path) => {
            // As a separate word, a value that starts with `-` would be parsed as a flag.
            let separator = if path.starts_with('-') { '=' } else { ' ' };
            format!("--trust-field{separator}{}", quote_shell_word(path))
        }
        GuardOverride::AllowWrites(count) => format!("--allow-writes {count}"),
        GuardOverride::AllowDeletes(count) => format!("--allow-deletes {count}"),
    }
}

/// The inverse of [`format_flag`].
pub fn parse_flag(text: &str) -> Option<GuardOverride> {
    match text.split_once([' ', '=']).unwrap_or((text, "")) {
        ("--trust-job", "") => Some(GuardOverride::TrustJob),
        ("--trust-field", path) => shlex::split(path)?.pop().map(GuardOverride::TrustField),
        ("--allow-writes", count) => count.parse().ok().map(GuardOverride::AllowWrites),
        ("--allow-deletes", count) => count.parse().ok().map(GuardOverride::AllowDeletes),
        _ => None,
    }
}

fn serialize_flag<S: Serializer>(value: &Option<GuardOverride>, serializer: S) -> Result<S::Ok, S::Error> {
    value.as_ref().map(format_flag).serialize(serializer)
}

fn deserialize_flag<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<GuardOverride>, D::Error> {
    Ok(Option::<String>::deserialize(deserializer)?.as_deref().and_then(parse_flag))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_override_round_trips_through_its_stored_flag() {
        let trust_field = |path: &str| Some(GuardOverride::TrustField(path.to_owned()));
        for (flag, expected) in [
            (None, None),
            (Some("--trust-job"), Some(GuardOverride::TrustJob)),
            (Some("--allow-writes 51"), Some(GuardOverride::AllowWrites(51))),
            (Some("--allow-deletes 8"), Some(GuardOverride::AllowDeletes(8))),
            (Some("--trust-field doc.price"), trust_field("doc.price")),
            (Some("--trust-field 'a b=c'"), trust_field("a b=c")),
            (Some("--trust-field=-rank"), trust_field("-rank")),
        ] {
            let stored = json!({"guard": "writes", "cause": "too many", "lifted_by": flag});
            let record: RefusalRecord = serde_json::from_value(stored.clone()).unwrap();
            assert_eq!((&record.guard_override, json!(record)), (&expected, stored));
        }
    }

    #[test]
    fn an_unknown_or_malformed_flag_is_no_override() {
        for flag in ["", "--force", "--trust-job yes", "--trust-field", "--allow-writes many"] {
            assert_eq!(parse_flag(flag), None, "{flag}");
        }
    }
}
