//! Traversal of a parsed jq program.

use jaq_core::load::lex::StrPart;
use jaq_core::load::parse::Term;
use jaq_core::path::Part;

/// The terms directly inside `term`, except those in a destructuring pattern.
pub fn list_children<'t, 's>(term: &'t mut Term<&'s str>) -> Vec<&'t mut Term<&'s str>> {
    match term {
        Term::Id | Term::Recurse | Term::Num(_) | Term::Break(_) | Term::Var(_) | Term::Arr(None) => {
            Vec::new()
        }
        Term::Arr(Some(inner)) | Term::Neg(inner) | Term::Label(_, inner) => vec![inner],
        Term::Str(_, parts) => parts
            .iter_mut()
            .filter_map(|part| if let StrPart::Term(inner) = part { Some(inner) } else { None })
            .collect(),
        Term::Obj(entries) => {
            entries.iter_mut().flat_map(|(key, value)| [Some(key), value.as_mut()]).flatten().collect()
        }
        Term::BinOp(left, _, right) => vec![left, right],
        Term::Fold(_, items, _, arguments) => arguments.iter_mut().chain([&mut **items]).collect(),
        Term::TryCatch(body, handler) => [&mut **body].into_iter().chain(handler.as_deref_mut()).collect(),
        Term::IfThenElse(arms, other) => arms
            .iter_mut()
            .flat_map(|(condition, then)| [condition, then])
            .chain(other.as_deref_mut())
            .collect(),
        Term::Def(defs, rest) => defs.iter_mut().map(|def| &mut def.body).chain([&mut **rest]).collect(),
        Term::Call(_, arguments) => arguments.iter_mut().collect(),
        Term::Path(inner, path) => {
            let indices = path.0.iter_mut().flat_map(|(part, _)| match part {
                Part::Index(index) => [Some(index), None],
                Part::Range(start, end) => [start.as_mut(), end.as_mut()],
            });
            indices.flatten().chain([&mut **inner]).collect()
        }
    }
}

/// Whether `predicate` holds for `term` or for any term inside it.
pub fn contains_term<'s>(term: &mut Term<&'s str>, predicate: &impl Fn(&Term<&'s str>) -> bool) -> bool {
    predicate(term) || list_children(term).into_iter().any(|child| contains_term(child, predicate))
}
