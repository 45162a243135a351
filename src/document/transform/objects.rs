//! Builds a jq program's object literals in one step.
//!
//! jaq evaluates `{a, b, c}` as `{a} + ({b} + {c})`, which is quadratic in the number of keys, and most
//! transforms consist mainly of such literals. Here `{a, b: f}` becomes the call `!object(f; ".a\0=b")`.

use jaq_core::load::Arena;
use jaq_core::load::lex::StrPart;
use jaq_core::load::parse::Term;
use jaq_core::native::{self, Fun};
use jaq_core::{Cv, ValR, ValT};
use jaq_json::{Map, Val};
use smallvec::SmallVec;

use super::budget::Data;
use super::syntax::list_children;

/// Not a valid jq identifier, so it cannot collide with a name in the program.
const NATIVE_NAME: &str = "!object";
/// A literal with more computed values is left to jaq.
const MAX_VALUES: usize = 128;
/// The prefixes of a key whose value comes from the input, and of a key whose value is the next argument.
const PICKED: char = '.';
const COMPUTED: char = '=';

pub fn list_natives() -> impl Iterator<Item = Fun<Data>> {
    (0..=MAX_VALUES).map(|values| {
        native::run::<Data>((NATIVE_NAME, native::v(values + 1), |cv| native::bome(build_object(cv))))
    })
}

fn build_object((mut context, input): Cv<'_, Data>) -> ValR<Val> {
    let Val::TStr(list) = context.pop_var() else { return Ok(Val::Null) };
    let keys = SmallVec::<[&[u8]; 16]>::from_iter(list.split(|&byte| byte == 0));
    let computed = keys.iter().filter(|key| key[0] == COMPUTED as u8);
    // The last argument is popped first.
    let mut values = SmallVec::<[Val; 16]>::from_iter(computed.map(|_| context.pop_var()));
    let mut object = Map::with_capacity_and_hasher(keys.len(), Default::default());
    for key in keys {
        let name = Val::utf8_str(list.slice_ref(&key[1..]));
        let value = if key[0] == PICKED as u8 {
            input.clone().index(&name)?
        } else {
            values.pop().unwrap_or_default()
        };
        object.insert(name, value);
    }
    Ok(Val::obj(object))
}

/// A literal with computed keys is left unchanged.
pub fn rewrite_literals<'s>(term: &mut Term<&'s str>, arena: &'s Arena) {
    list_children(term).into_iter().for_each(|child| rewrite_literals(child, arena));
    if let Term::Obj(entries) = term
        && let Some(call) = convert_to_call(entries, arena)
    {
        *term = call;
    }
}

type Entry<'s> = (Term<&'s str>, Option<Term<&'s str>>);

fn convert_to_call<'s>(entries: &[Entry<'s>], arena: &'s Arena) -> Option<Term<&'s str>> {
    let (mut keys, mut arguments) = (Vec::new(), Vec::new());
    for (key, value) in entries {
        let (name, value) = match (key, value) {
            (Term::Var(name), None) => (&name[1..], Some(key)),
            (Term::Str(None, parts), _) => match parts[..] {
                [StrPart::Str(name)] if !name.contains('\0') => (name, value.as_ref()),
                _ => return None,
            },
            _ => return None,
        };
        keys.push(format!("{}{name}", if value.is_some() { COMPUTED } else { PICKED }));
        arguments.extend(value.cloned());
    }
    (!keys.is_empty() && arguments.len() <= MAX_VALUES).then(|| {
        arguments.push(Term::Str(None, vec![StrPart::Str(arena.alloc(keys.join("\0")).as_str())]));
        Term::Call(NATIVE_NAME, arguments)
    })
}
