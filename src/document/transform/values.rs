//! Converts documents to jq values and back. jaq's reader would parse the text a second time, and its writer
//! formats every byte, so they are used only for the uncommon cases.

use bytes::Bytes;
use jaq_json::{Map, Num, Val, read, write};

use super::budget::{Interruption, MAX_VALUE_DEPTH};
use crate::document::json::{JsonKind, MAX_BYTES, Node};

pub fn from_document(document: Node<'_>) -> Option<Val> {
    from_node(document, document.raw(), &Bytes::copy_from_slice(document.raw()))
}

/// Strings share `copy`, which holds the same bytes as `text`.
fn from_node(node: Node<'_>, text: &[u8], copy: &Bytes) -> Option<Val> {
    let convert = |node| from_node(node, text, copy);
    Some(match node.kind() {
        JsonKind::Null => Val::Null,
        JsonKind::True | JsonKind::False => Val::Bool(node.kind() == JsonKind::True),
        JsonKind::Text => {
            let start = node.raw().as_ptr().addr() - text.as_ptr().addr();
            Val::utf8_str(copy.slice(start + 1..start + node.raw().len() - 1))
        }
        JsonKind::Number | JsonKind::EscapedText => read::parse_single(node.raw()).ok()?,
        JsonKind::Array => Val::Arr(node.elements().map(convert).collect::<Option<Vec<_>>>()?.into()),
        JsonKind::Object => {
            let mut object = Map::with_capacity_and_hasher(node.members().count(), Default::default());
            for (key, value) in node.members() {
                object.insert(convert(key)?, convert(value)?);
            }
            Val::obj(object)
        }
    })
}

/// Stops once `out` is longer than [`MAX_BYTES`], which the caller then rejects.
pub fn write_value(value: &Val, out: &mut Vec<u8>) -> std::io::Result<()> {
    write_at_depth(value, 0, out)
}

fn write_at_depth(value: &Val, depth: usize, out: &mut Vec<u8>) -> std::io::Result<()> {
    if depth > MAX_VALUE_DEPTH {
        Interruption::ValueDepth.raise();
    }
    // Without an early exit, so that it compiles to vector instructions.
    let has_escapes =
        |text: &[u8]| text.iter().fold(false, |any, byte| any | matches!(byte, b'"' | b'\\' | ..0x20 | 0x7f));
    match value {
        Val::TStr(text) if !has_escapes(text) => {
            out.push(b'"');
            out.extend_from_slice(text);
            out.push(b'"');
        }
        Val::Num(Num::Int(number)) => out.extend_from_slice(itoa::Buffer::new().format(*number).as_bytes()),
        Val::Num(Num::Dec(digits)) => out.extend_from_slice(digits.as_bytes()),
        Val::Arr(elements) if !elements.is_empty() => {
            for (position, element) in elements.iter().enumerate() {
                out.push(if position == 0 { b'[' } else { b',' });
                write_at_depth(element, depth + 1, out)?;
                if out.len() > MAX_BYTES {
                    break;
                }
            }
            out.push(b']');
        }
        Val::Obj(members) if !members.is_empty() => {
            for (position, (key, value)) in members.iter().enumerate() {
                out.push(if position == 0 { b'{' } else { b',' });
                write_at_depth(key, depth + 1, out)?;
                out.push(b':');
                write_at_depth(value, depth + 1, out)?;
                if out.len() > MAX_BYTES {
                    break;
                }
            }
            out.push(b'}');
        }
        _ => write::write(out, &write::Pp::default(), 0, value)?,
    }
    Ok(())
}
