//! Finds a field in a JSON body without building the rest of it.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

/// The exact text at `path`, or `None` if a segment is absent or its parent is not an object.
pub fn find_field<'a>(body: &'a [u8], path: &[String]) -> Option<&'a [u8]> {
    path.iter().try_fold(body, |object, name| {
        let mut found = None;
        // The search stops at the member, which the parser reports as an unfinished object.
        _ = serde_json::Deserializer::from_slice(object)
            .deserialize_map(MemberVisitor { name, found: &mut found });
        found.map(|value| value.get().as_bytes())
    })
}

struct MemberVisitor<'a, 'body> {
    name: &'a str,
    found: &'a mut Option<&'body RawValue>,
}

impl<'body> Visitor<'body> for MemberVisitor<'_, 'body> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'body>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some(is_match) = members.next_key_seed(NameMatcher(self.name))? {
            if is_match {
                *self.found = Some(members.next_value()?);
                break;
            }
            members.next_value::<IgnoredAny>()?;
        }
        Ok(())
    }
}

/// Compares a member's name without copying it.
struct NameMatcher<'a>(&'a str);

impl<'body> DeserializeSeed<'body> for NameMatcher<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'body>>(self, deserializer: D) -> Result<bool, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for NameMatcher<'_> {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a name")
    }

    fn visit_str<E>(self, name: &str) -> Result<bool, E> {
        Ok(name == self.0)
    }
}
