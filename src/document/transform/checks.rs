//! Inserts checks where a jq program can exceed its [`super::budget`] without evaluating a term.
//!
//! That is in the native functions `range`, `tojson` and `fromjson`, in multiplication, and in the
//! recursive traversal of a value that a loop has built.

use jaq_core::load;
use jaq_core::load::parse::{BinaryOp, Def, Pattern, Term};
use jaq_core::native::{self, Fun};
use jaq_core::ops::Math;
use jaq_core::{Cv, ValR};
use jaq_json::Val;

use super::budget::{Data, Interruption, MAX_VALUE_DEPTH};
use super::syntax::{contains_term, list_children};

/// Each public name, with the private name by which [`WRAPPERS`] calls the native function.
const WRAPPED_NATIVES: [(&str, &str); 3] =
    [("range", "_range"), ("tojson", "_tojson"), ("fromjson", "_fromjson")];
/// The `| .` costs a step for each number.
const WRAPPERS: &str = "
    def range($from; $to; $by): _range($from; $to; $by) | .;
    def tojson: if _check_value then _tojson end;
    def fromjson: if _check_json_depth then _fromjson end;";
const CHECK_VALUE: &str = "_check_value";
/// Not valid jq identifiers, so they cannot collide with a name in the program.
const CHECK_LOOP_STATE: &str = "!check_loop_state";
const MULTIPLY: &str = "!multiply";
const FACTOR: &str = "$!factor";

/// Adds the wrappers to jaq's definitions, and checks to the recursive ones.
pub fn instrument_prelude(defs: impl Iterator<Item = Def>) -> impl Iterator<Item = Def> {
    let wrappers = load::parse(WRAPPERS, |parser| parser.defs()).unwrap_or_default();
    wrappers.into_iter().chain(defs).map(|mut def| {
        if let Term::Def(inner_defs, _) = &mut def.body {
            inner_defs.iter_mut().for_each(instrument_recursion);
        }
        def
    })
}

/// Adds the checks to jaq's native functions, and renames those that have a wrapper.
pub fn instrument_natives(natives: impl Iterator<Item = Fun<Data>>) -> impl Iterator<Item = Fun<Data>> {
    let renamed = natives.map(|(name, arguments, function)| {
        let wrapped = WRAPPED_NATIVES.iter().find(|(public_name, _)| *public_name == name);
        (wrapped.map_or(name, |(_, private_name)| private_name), arguments, function)
    });
    renamed.chain([
        native::run::<Data>((CHECK_VALUE, native::v(0), |cv| native::bome(check_value(cv)))),
        native::run::<Data>(("_check_json_depth", native::v(0), |cv| native::bome(check_json_depth(&cv.1)))),
        native::run::<Data>((CHECK_LOOP_STATE, native::v(0), |cv| native::bome(check_loop_state(cv)))),
        native::run::<Data>((MULTIPLY, native::v(2), |cv| native::bome(multiply(cv)))),
    ])
}

/// Rewrites the user's program. Every output stays the same, also in a path expression.
pub fn instrument_program(term: &mut Term<&str>) {
    list_children(term).into_iter().for_each(instrument_program);
    match term {
        Term::Def(defs, _) => defs.iter_mut().for_each(instrument_recursion),
        Term::Fold(keyword, _, _, arguments) => {
            let Some(update) = arguments.get_mut(1) else { return };
            if contains_term(update, &can_nest_input) {
                prepend_check(update, Term::Call(CHECK_LOOP_STATE, Vec::new()));
                if *keyword == "reduce" {
                    let mut check = Term::Id;
                    prepend_check(&mut check, Term::Call(CHECK_VALUE, Vec::new()));
                    *term = pipe(std::mem::take(term), check);
                }
            }
        }
        // A product with a decimal literal is a float or an error.
        Term::BinOp(left, BinaryOp::Math(Math::Mul), right) if !is_decimal(left) && !is_decimal(right) => {
            *term = Term::Call(MULTIPLY, vec![std::mem::take(&mut **left), std::mem::take(&mut **right)]);
        }
        Term::BinOp(path, BinaryOp::UpdateMath(Math::Mul), factor) => {
            let product = Term::Call(MULTIPLY, vec![Term::Id, Term::Var(FACTOR)]);
            let update = Term::BinOp(std::mem::take(path), BinaryOp::Update, product.into());
            let binding = BinaryOp::Pipe(Some(Pattern::Var(FACTOR)));
            *term = Term::BinOp(std::mem::take(factor), binding, update.into());
        }
        _ => {}
    }
}

fn instrument_recursion(def: &mut Def<&str>) {
    let (name, arity) = (def.name, def.args.len());
    let is_self_call = |term: &Term<&str>| matches!(term, Term::Call(callee, arguments) if *callee == name && arguments.len() == arity);
    if !contains_term(&mut def.body, &is_self_call) {
        return;
    }
    // Each tail call would add a closure to a chain that jaq drops recursively. Other calls use the stack,
    // whose limit then bounds the chain.
    if def.args.iter().any(|argument| !argument.starts_with('$')) {
        def.body = pipe(std::mem::take(&mut def.body), Term::Id);
    }
    let variables = def.args.iter().filter(|argument| argument.starts_with('$'));
    let state = variables
        .fold(Term::Id, |state, name| Term::BinOp(state.into(), BinaryOp::Comma, Term::Var(*name).into()));
    let check = Term::Call(CHECK_LOOP_STATE, Vec::new());
    let check = if matches!(state, Term::Id) { check } else { pipe(Term::Arr(Some(state.into())), check) };
    prepend_check(&mut def.body, check);
}

/// Unlike `check | term`, `if check then term end` keeps `term` a path expression.
fn prepend_check<'s>(term: &mut Term<&'s str>, check: Term<&'s str>) {
    *term = Term::IfThenElse(vec![(check, std::mem::take(term))], None);
}

fn pipe<'s>(left: Term<&'s str>, right: Term<&'s str>) -> Term<&'s str> {
    Term::BinOp(left.into(), BinaryOp::Pipe(None), right.into())
}

/// False for the terms of arithmetic, which most loops consist of.
fn can_nest_input(term: &Term<&str>) -> bool {
    match term {
        Term::Id | Term::Num(_) | Term::Str(..) | Term::Var(_) | Term::Path(..) | Term::IfThenElse(..) => {
            false
        }
        Term::BinOp(_, BinaryOp::Math(_) | BinaryOp::Cmp(_) | BinaryOp::Alt, _) => false,
        Term::Call(name, _) => *name != MULTIPLY,
        _ => true,
    }
}

fn is_decimal(term: &Term<&str>) -> bool {
    matches!(term, Term::Num(digits) if digits.contains('.'))
}

fn check_value((context, input): Cv<'_, Data>) -> ValR<Val> {
    context.data().budget.check_value(&input);
    Ok(Val::Bool(true))
}

fn check_loop_state((context, input): Cv<'_, Data>) -> ValR<Val> {
    context.data().budget.check_loop_state(&input);
    Ok(Val::Bool(true))
}

fn multiply((mut context, _): Cv<'_, Data>) -> ValR<Val> {
    let (right, left) = (context.pop_var(), context.pop_var());
    context.data().budget.check_product(&left, &right);
    left * right
}

/// jaq's JSON parser is recursive, and descends into text that later turns out to be invalid.
fn check_json_depth(input: &Val) -> ValR<Val> {
    let (Val::TStr(text) | Val::BStr(text)) = input else { return Ok(Val::Bool(true)) };
    let (mut bytes, mut depth, mut is_in_string) = (text.iter(), 0_usize, false);
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => _ = bytes.next(),
            b'[' | b'{' if !is_in_string => depth += 1,
            b']' | b'}' if !is_in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > MAX_VALUE_DEPTH {
            Interruption::ValueDepth.raise();
        }
    }
    Ok(Val::Bool(true))
}
