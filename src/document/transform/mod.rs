//! Compiles and runs the job's jq program.

mod budget;
mod checks;
mod objects;
mod syntax;
mod values;

use std::collections::HashSet;
use std::sync::OnceLock;

use jaq_core::load::parse::Def;
use jaq_core::load::{self, Arena, File, Loader};
use jaq_core::{Compiler, Ctx, Filter, ValXs, Vars};
use jaq_json::Val;
use parking_lot::Mutex;

use super::json::Node;
use crate::error::{Error, Result};
use crate::util::cancellation::Cancellation;
use crate::util::thread_pool::fail_current_task;
use budget::{Budget, Context, Data, INLINE_STACK_BYTES, Interruption, MAX_STACK_BYTES};

const FAILURE_MESSAGE: &str = "the transform fails on this document. To see jq's error, run document.transform on the document with `jq`";
const JOB_KEY: &str = "document.transform";
/// Each such document can use the whole time limit, so a run over many of them would not finish.
const MAX_DOCUMENTS_OVER_LIMIT: usize = 10;

/// These would make the output depend on the environment or the time, or would exit the process.
const DISABLED_FUNCTIONS: [&str; 6] = ["env", "now", "halt", "halt_error", "localtime", "strflocaltime"];

pub struct Transform {
    filter: Filter<Data>,
    cancellation: Cancellation,
    ids_over_limit: Mutex<HashSet<String>>,
    /// Set once more than [`MAX_DOCUMENTS_OVER_LIMIT`] documents have exceeded a limit.
    fatal_interruption: OnceLock<Interruption>,
}

impl Transform {
    pub fn compile(code: &str) -> Result<Self> {
        // Compiles the original program first, so that an error quotes only what the user wrote.
        let (arena, plain) = (Arena::default(), Self::link(code, None)?);
        let Some(mut body) = load::parse(code, |parser| parser.term()) else { return Ok(plain) };
        checks::instrument_program(&mut body);
        objects::rewrite_literals(&mut body, &arena);
        Self::link("_program", Some(Def { name: "_program", args: Vec::new(), body }))
    }

    /// Makes `cancellation` interrupt a running program, and fail the enclosing task.
    pub fn with_cancellation(self, cancellation: Cancellation) -> Self {
        Self { cancellation, ..self }
    }

    fn link(code: &str, program: Option<Def<&str>>) -> Result<Self> {
        let defs =
            checks::instrument_prelude(jaq_core::defs().chain(jaq_std::defs()).chain(jaq_json::defs()));
        let funs =
            jaq_core::funs().chain(jaq_std::funs()).chain(jaq_json::funs()).chain(objects::list_natives());
        let (funs, arena) = (checks::instrument_natives(funs), Arena::default());
        let defs = Vec::from_iter(defs.filter(|def| !DISABLED_FUNCTIONS.contains(&def.name)));
        let loader = Loader::new(defs.into_iter().chain(program));
        let modules = loader.load(&arena, File { code, path: () }).map_err(|errors| {
            let cause = String::from_iter(errors.iter().map(|(_, error)| format_syntax_error(error)));
            Error::job(JOB_KEY, cause).with_advice("Correct the jq program.")
        })?;
        let compiler = Compiler::default()
            .with_funs(funs.filter(|(name, ..)| !DISABLED_FUNCTIONS.contains(name)))
            .with_global_vars(["$id"]);
        let filter = compiler.compile(modules).map_err(|errors| {
            let name = errors.iter().flat_map(|(_, errors)| errors).next().map_or("", |(name, _)| name);
            if DISABLED_FUNCTIONS.contains(&name) {
                Error::job(
                    JOB_KEY,
                    format!(
                        "`{name}` is disabled, because the transform must give the same output in every run"
                    ),
                )
                .with_advice(
                    "Remove it. To exclude a field from the comparison, list it in document.volatile.",
                )
            } else {
                Error::job(JOB_KEY, format!("`{name}` is not defined")).with_advice(
                    "Check its spelling and number of arguments. The only predefined variable is `$id`.",
                )
            }
        })?;
        let (cancellation, ids_over_limit, fatal_interruption) = Default::default();
        Ok(Self { filter, cancellation, ids_over_limit, fatal_interruption })
    }

    /// Writes the program's single output and returns true, or returns false if it has no output.
    /// jq's own errors quote the document's values, so they are replaced with a fixed message.
    pub fn apply(&self, id: &str, document: Node<'_>, out: &mut Vec<u8>) -> Result<bool, &'static str> {
        if let Some(interruption) = self.fatal_interruption.get() {
            return Err(self.record_interruption(id, *interruption));
        }
        let mut result = self.apply_within_limits(id, document, out, INLINE_STACK_BYTES);
        if result == Err(Interruption::Stack) {
            result = std::thread::scope(|scope| {
                let apply = || self.apply_within_limits(id, document, out, MAX_STACK_BYTES);
                let thread =
                    std::thread::Builder::new().stack_size(2 * MAX_STACK_BYTES).spawn_scoped(scope, apply);
                thread.ok().and_then(|thread| thread.join().ok()).unwrap_or(Err(Interruption::Stack))
            });
        }
        result.map_err(|interruption| self.record_interruption(id, interruption))?
    }

    fn apply_within_limits(
        &self,
        id: &str,
        document: Node<'_>,
        out: &mut Vec<u8>,
        max_stack_bytes: usize,
    ) -> Result<Result<bool, &'static str>, Interruption> {
        let Some(input) = values::from_document(document) else { return Ok(Err(FAILURE_MESSAGE)) };
        Budget::run(document.raw().len(), max_stack_bytes, &self.cancellation, |budget| {
            let mut outputs = self.evaluate(id, input, budget);
            let Some(output) = outputs.next().transpose().map_err(|_| FAILURE_MESSAGE)? else {
                return Ok(false);
            };
            if outputs.next().transpose().map_err(|_| FAILURE_MESSAGE)?.is_some() {
                return Err(
                    "the transform gives more than one output for this document. Make document.transform give at most one",
                );
            }
            values::write_value(&output, out).map_err(|_| FAILURE_MESSAGE)?;
            Ok(true)
        })
    }

    fn evaluate<'a>(&'a self, id: &str, input: Val, budget: &'a Budget<'a>) -> ValXs<'a, Val> {
        let context = Context { program: &self.filter.lut, budget };
        self.filter.id.run((Ctx::<Data>::new(context, Vars::new([Val::from(id.to_owned())])), input))
    }

    /// Returns why the document is unreadable. Also fails the run if it is cancelled, or if too many
    /// documents have exceeded a limit.
    fn record_interruption(&self, id: &str, interruption: Interruption) -> &'static str {
        let mut ids = self.ids_over_limit.lock();
        if ids.len() <= MAX_DOCUMENTS_OVER_LIMIT {
            ids.insert(id.to_owned());
        }
        if let Some(reason) = self.cancellation.get_reason() {
            fail_current_task(reason.clone());
        } else if ids.len() > MAX_DOCUMENTS_OVER_LIMIT {
            let message = self.fatal_interruption.get_or_init(|| interruption).get_message();
            let cause = format!("on more than {MAX_DOCUMENTS_OVER_LIMIT} documents, {message}");
            fail_current_task(Error::failed(cause));
        }
        interruption.get_message()
    }
}

fn format_syntax_error(error: &load::Error<&str>) -> String {
    let first = match error {
        load::Error::Lex(errors) => errors.first().map(|(expected, at)| (expected.as_str(), *at)),
        load::Error::Parse(errors) => errors.first().map(|(expected, at)| (expected.as_str(), *at)),
        load::Error::Io(_) => None,
    };
    match first {
        Some((expected, "")) => format!("expected {expected} at the end of the jq program"),
        Some((expected, at)) => format!("expected {expected} at `{at:.20}` in the jq program"),
        None => "the jq program cannot import modules, so it must define its functions inline".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use jaq_json::read;
    use proptest::prelude::*;

    use super::*;
    use crate::document::json::Parser;
    use crate::document::test_values::{build_seeded_config, generate_value, serialize_randomly};

    fn apply(code: &str, document: &str) -> Result<Option<String>, &'static str> {
        let (mut out, mut parser) = (Vec::new(), Parser::default());
        let document = parser.parse(document.as_bytes()).unwrap();
        let has_output = Transform::compile(code).unwrap().apply("p1", document, &mut out)?;
        Ok(has_output.then(|| String::from_utf8(out).unwrap()))
    }

    /// Returns each output of `program` as text, or `None` for an error.
    fn list_outputs(program: &Transform, input: Val, write: impl Fn(&Val) -> String) -> Vec<Option<String>> {
        let collect_outputs = |budget: &Budget| {
            program.evaluate("p1", input, budget).map(|output| output.ok().as_ref().map(&write)).collect()
        };
        Budget::run(0, INLINE_STACK_BYTES, &program.cancellation, collect_outputs).unwrap()
    }

    #[test]
    fn the_rewritten_program_has_the_same_outputs_as_the_original() {
        let programs = [
            ".",
            r#"{b, a, $id, "B": .b, a: 1, "": 2, "x\ny": 3}"#,
            r#"{a: (1, 2), b, B: (3, .a)} | {a, b: {B, c: [.[]]}}"#,
            r#"{a, b: empty}, {}, {(.a | tojson): 1, b}, {"\(1)": 1, a}, {a: 1.50, b: (1 / 3), c: [[], {}]}"#,
            r#"def f($b): {$b, a}; [.. | try f(1) catch 0], (. as $d | reduce (1, 2) as $n ({}; {$n, $d}))"#,
            r#"if type == "object" then . + {id: $id} | map_values({v: .}) else {a: tojson} end"#,
            r#"[(1, 2) * (3, "ab")], (.a *= (2, 3)), (.[]? *= 2), ({a: {b: 1}} * {a: {c: .}}), "\({a} | .a * 2)""#,
            r#"def f(g; $n): if $n > 0 then g | f(g; $n - 1) end; [f([.]; 3)], [path(f(.a; 2))], (f(.a; 2) |= 1)"#,
            r#"[foreach (1, 2) as $n (.; [.], $n)], (reduce ("a", "b") as $k (.; getpath([$k]))) |= 1"#,
        ];
        let programs =
            programs.map(|code| (Transform::compile(code).unwrap(), Transform::link(code, None).unwrap()));
        let written = |value: &Val| {
            let mut out = Vec::new();
            values::write_value(value, &mut out).unwrap();
            String::from_utf8(out).unwrap()
        };
        proptest!(build_seeded_config(500), |(value in generate_value(), seed: u64)| {
            let (text, mut parser) = (serialize_randomly(&value, seed), Parser::default());
            let converted = values::from_document(parser.parse(text.as_bytes()).unwrap()).unwrap();
            let parsed = read::parse_single(text.as_bytes()).unwrap();
            for (fast, plain) in &programs {
                prop_assert_eq!(list_outputs(fast, converted.clone(), written), list_outputs(plain, parsed.clone(), Val::to_string));
            }
        });
    }

    #[test]
    fn an_unbounded_program_stops_at_a_limit() {
        use Interruption::{IntegerSize, Memory, Stack, Steps, Timeout, ValueDepth};
        let cases: [(&str, &[Interruption]); 17] = [
            ("def f: f; try f catch 0", &[Steps, Timeout]),
            ("last(range(0; 1; 0))", &[Steps, Timeout]),
            ("def f: 1 + f; f", &[Stack]),
            ("def f: [f]; f", &[Stack]),
            ("def f(g): f(g); f(.)", &[Stack]),
            ("def f: 1, (f | .); last(f)", &[Stack, Steps, Timeout]),
            ("def f: . |= f; f", &[Stack]),
            (r#"[repeat("x" * 1000)]"#, &[Memory]),
            (r#"{a: "x"} | until(false; .a = "\(.a)\(.a)")"#, &[Memory]),
            (r#""x" * 1000000000000"#, &[Memory]),
            (r#"{a: "x"} | .a *= 100000000000000000000000"#, &[Memory]),
            ("reduce range(40) as $n (0; [., .]) | tostring", &[Memory]),
            ("until(false; [.])", &[ValueDepth]),
            ("reduce range(1000000) as $n (.; {a: .})", &[ValueDepth]),
            ("def f($x): f([$x]); f(0)", &[ValueDepth]),
            (r#""[" * 1000000 | fromjson"#, &[ValueDepth]),
            ("2 | until(false; . * .)", &[IntegerSize]),
        ];
        for (code, expected) in cases {
            let message = apply(code, "{}").unwrap_err();
            assert!(expected.iter().any(|limit| limit.get_message() == message), "{code}: {message}");
        }
    }

    #[test]
    fn a_cancellation_interrupts_only_its_own_transform() {
        let (cancellation, mut parser) = (Cancellation::default(), Parser::default());
        let (code, document) = ("last(range(1000))", parser.parse(b"{}").unwrap());
        let cancelled = Transform::compile(code).unwrap().with_cancellation(cancellation.clone());
        cancellation.cancel(Error::failed("stopped"));
        let result = cancelled.apply("p1", document, &mut Vec::new());
        assert_eq!(result, Err(Interruption::Cancelled.get_message()));
        assert_eq!(apply(code, "{}"), Ok(Some("999".to_owned())));
    }

    #[test]
    fn long_loops_and_recursion_over_a_deep_document_are_within_the_limits() {
        let document = format!("{}1{}", "[".repeat(200), "]".repeat(200));
        for (code, expected) in [
            ("0 | until(. == 50000; . + 1)", "50000"),
            ("reduce range(20000) as $n ({}; .[$n | tostring] = [$n]) | length", "20000"),
            (r#"def depth: if type == "array" then 1 + (map(depth) | max) else 0 end; depth"#, "200"),
            ("walk(.) | tojson | fromjson | flatten", "[1]"),
        ] {
            assert_eq!(apply(code, &document), Ok(Some(expected.to_owned())), "{code}");
        }
    }

    #[test]
    fn numbers_keep_every_digit() {
        let output = apply("{id: $id, a, b}", r#"{"a": 18446744073709551615, "b": 0.10000000000000000001}"#);
        assert_eq!(
            output.unwrap().unwrap(),
            r#"{"id":"p1","a":18446744073709551615,"b":0.10000000000000000001}"#
        );
    }

    #[test]
    fn no_output_drops_the_document_and_two_are_an_error() {
        assert_eq!(apply("select(.live)", r#"{"live": false}"#), Ok(None));
        assert!(apply("., .", "{}").unwrap_err().contains("more than one"));
    }

    #[test]
    fn an_error_quotes_no_value() {
        assert_eq!(apply(".card + 1", r#"{"card": "4111"}"#), Err(FAILURE_MESSAGE));
    }

    #[test]
    fn a_compile_error_names_its_cause() {
        let error = |code| Transform::compile(code).err().unwrap().cause;
        assert!(error("{at: now}").contains("`now` is disabled"));
        assert!(error("env.HOME").contains("`env` is disabled"));
        assert!(error("$key").contains("`$key` is not defined"));
        assert!(error("{a: ").contains("expected"));
    }
}
