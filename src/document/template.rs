//! Templates that build a name from a document, such as `orders-{created_at:%Y.%m}`.

use super::canonical::parse_instant;
use super::json::Node;
use crate::error::{Error, Result};
use crate::util::time::Timestamp;

#[derive(Clone, Debug, PartialEq)]
pub struct Template(Vec<Segment>);

#[derive(Clone, Debug, PartialEq)]
enum Segment {
    Text(String),
    Id,
    Field { path: String, time_pattern: Option<String> },
}

impl Template {
    /// `{id}` is the document's id, `{a.b}` a field, and `{a:%Y}` a time field in UTC. `{{` and
    /// `}}` are literal braces.
    pub fn parse(text: &str) -> Result<Self> {
        let (mut segments, mut rest) = (Vec::new(), text);
        while let Some((before, after)) = rest.split_once('{') {
            segments.push(Segment::Text(before.replace("}}", "}")));
            if let Some(after) = after.strip_prefix('{') {
                segments.push(Segment::Text("{".to_owned()));
                rest = after;
                continue;
            }
            let (inside, after) = after.split_once('}').ok_or_else(|| {
                Error::usage(format!("a `{{` in `{text}` is not closed with `}}`"))
                    .with_advice("Add the `}`, or write `{{` for a literal brace.")
            })?;
            segments.push(match inside.split_once(':') {
                None if inside == "id" => Segment::Id,
                None => Segment::Field { path: inside.to_owned(), time_pattern: None },
                Some((path, pattern)) if Timestamp::is_pattern(pattern) => {
                    Segment::Field { path: path.to_owned(), time_pattern: Some(pattern.to_owned()) }
                }
                Some((_, pattern)) => {
                    return Err(Error::usage(format!("`{pattern}` is not a strftime pattern"))
                        .with_advice("After the `:`, write a pattern such as %Y.%m."));
                }
            });
            rest = after;
        }
        segments.push(Segment::Text(rest.replace("}}", "}")));
        Ok(Self(segments))
    }

    pub fn has_id(&self) -> bool {
        self.0.contains(&Segment::Id)
    }

    pub fn fields(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|segment| match segment {
            Segment::Field { path, .. } => Some(path.as_str()),
            _ => None,
        })
    }

    /// Fails with the path of a field that the document lacks.
    pub fn render(&self, id: &str, document: Node<'_>) -> Result<String, String> {
        let render = |segment: &Segment| match segment {
            Segment::Text(text) => Ok(text.clone()),
            Segment::Id => Ok(id.to_owned()),
            Segment::Field { path, time_pattern } => {
                let text = document.get_path(path).and_then(|value| match time_pattern {
                    Some(pattern) => parse_instant(value)?.format(pattern),
                    None => value.to_scalar().map(String::from),
                });
                text.ok_or_else(|| path.clone())
            }
        };
        self.0.iter().map(render).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::document::json::Parser;

    #[test]
    fn renders_ids_fields_and_times_in_utc() {
        let mut parser = Parser::default();
        let document = parser.parse(br#"{"shop": {"n": 7}, "at": "2024-03-01T01:00:00+03:00"}"#).unwrap();
        let render = |text| Template::parse(text).unwrap().render("p1", document);
        assert_eq!(render("o-{shop.n}-{at:%Y.%m}/{id}").unwrap(), "o-7-2024.02/p1");
        assert_eq!(render("fp:{{{id}}}:{{a}}").unwrap(), "fp:{p1}:{a}");
        assert_eq!(render("o-{absent}").unwrap_err(), "absent");
        assert!(Template::parse("o-{at").is_err() && Template::parse("{at:%!}").is_err());
    }
}
