//! Generates JSON values with a unique representation, and random serializations of them, for property tests.

use std::collections::BTreeMap;

use fastrand::Rng;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

pub fn build_seeded_config(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Null,
    Bool(bool),
    /// Digits that do not end in zero, and a power of ten. Zero is `(0, 0)`.
    Number(i128, i32),
    Text(String),
    Array(Vec<Value>),
    Object(BTreeMap<String, Value>),
}

impl Value {
    fn from_digits(digits: i128, power: i32) -> Self {
        match digits {
            0 => Self::Number(0, 0),
            _ if digits % 10 == 0 => Self::from_digits(digits / 10, power + 1),
            _ => Self::Number(digits, power),
        }
    }

    /// Returns the same value with a minimal change to one leaf.
    pub fn mutate_leaf(&self, seed: u64) -> Self {
        let mut mutated = self.clone();
        let child = match &mut mutated {
            Self::Null => return Self::Bool(false),
            Self::Bool(boolean) => return Self::Bool(!*boolean),
            Self::Number(digits, power) => return Self::from_digits(*digits + 1, *power),
            Self::Text(text) => return Self::Text(format!("{text}\0")),
            Self::Array(items) => Rng::with_seed(seed).choice(items.iter_mut()),
            Self::Object(members) => Rng::with_seed(seed).choice(members.values_mut()),
        };
        match child {
            Some(child) => *child = child.mutate_leaf(seed / 2),
            None => return Self::Null,
        }
        mutated
    }
}

pub fn generate_value() -> impl Strategy<Value = Value> {
    let text = r#"(long_shared_prefix)?[abB"\\/\n\x00é😀]{0,3}"#;
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::Bool),
        (prop_oneof![-11..11_i128, -(1_i128 << 100)..1 << 100], -4..4)
            .prop_map(|(d, p)| Value::from_digits(d, p)),
        text.prop_map(Value::Text),
    ];
    leaf.prop_recursive(4, 24, 5, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::Array),
            prop::collection::btree_map(text, inner, 0..5).prop_map(Value::Object),
        ]
    })
}

/// Serializes `value` with random key order, whitespace, escapes and number formats.
pub fn serialize_randomly(value: &Value, seed: u64) -> String {
    serialize_value(value, &mut Rng::with_seed(seed))
}

fn serialize_value(value: &Value, rng: &mut Rng) -> String {
    let text = match value {
        Value::Null => "null".to_owned(),
        Value::Bool(boolean) => boolean.to_string(),
        Value::Number(digits, power) => serialize_number(*digits, *power, rng),
        Value::Text(text) => {
            format!("\"{}\"", text.chars().map(|c| serialize_char(c, rng)).collect::<String>())
        }
        Value::Array(items) => {
            format!("[{}]", Vec::from_iter(items.iter().map(|v| serialize_value(v, rng))).join(","))
        }
        Value::Object(members) => {
            let member = |(k, v): (&String, _)| {
                format!("{}:{}", serialize_value(&Value::Text(k.clone()), rng), serialize_value(v, rng))
            };
            let mut members = Vec::from_iter(members.iter().map(member));
            rng.shuffle(&mut members);
            format!("{{{}}}", members.join(","))
        }
    };
    let mut space = || ["", "", " ", "\r\n\t"][rng.usize(..4)];
    format!("{}{text}{}", space(), space())
}

fn serialize_number(digits: i128, power: i32, rng: &mut Rng) -> String {
    let (zeros, decimals) = (rng.usize(..3), rng.usize(..5));
    let sign = if digits < 0 || digits == 0 && rng.bool() { "-" } else { "" };
    let mut text = format!("{:0width$}", digits.abs() * 10_i128.pow(zeros as u32), width = decimals + 1);
    if decimals > 0 {
        text.insert(text.len() - decimals, '.');
    }
    match power - zeros as i32 + decimals as i32 {
        0 if rng.bool() => format!("{sign}{text}"),
        power if rng.bool() => format!("{sign}{text}e{power}"),
        power => format!("{sign}{text}E{power:+03}"),
    }
}

fn serialize_char(c: char, rng: &mut Rng) -> String {
    match (c, rng.bool()) {
        ('"' | '\\' | '/', true) => format!("\\{c}"),
        ('\n', true) => "\\n".to_owned(),
        (' '.., true) => c.to_string(),
        _ => c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
    }
}
