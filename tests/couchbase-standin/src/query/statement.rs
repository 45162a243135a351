//! The syntax tree of the supported statements.

use std::fmt;

use serde_json::{Map, Value};

pub enum Statement {
    Select(Select),
    Explain(Select),
    CreateIndex { keyspace: [String; 3], index: Index, if_not_exists: bool },
    CreateCollection([String; 3]),
    DropCollection([String; 3]),
}

pub struct Select {
    pub projection: Projection,
    pub keyspace: [String; 3],
    pub alias: String,
    /// Bounds on the key, all of which must hold.
    pub conditions: Vec<(Comparison, Operand)>,
    pub order: Option<Order>,
    pub limit: Option<Operand>,
    pub offset: Option<Operand>,
}

impl Select {
    /// Whether the bounds admit only keys that start with `prefix`. The planner knows the values of
    /// the `parameters`, since the statement is not prepared.
    pub fn implies_prefix(&self, prefix: &str, parameters: &Map<String, Value>) -> bool {
        let has_bound = |comparisons: [Comparison; 2], is_inside: &dyn Fn(&[u8]) -> bool| {
            self.conditions.iter().any(|(comparison, operand)| {
                let bound = operand.resolve(parameters).and_then(Value::as_str);
                comparisons.contains(comparison) && bound.is_some_and(|bound| is_inside(bound.as_bytes()))
            })
        };
        let mut end = prefix.as_bytes().to_vec();
        if let Some(last) = end.last_mut() {
            *last += 1;
        }
        has_bound([Comparison::Greater, Comparison::GreaterOrEqual], &|low| low >= prefix.as_bytes())
            && has_bound([Comparison::Less; 2], &|high| high <= end.as_slice())
    }
}

pub enum Projection {
    Count,
    Value(Column),
    Array(Vec<Column>),
}

impl Projection {
    pub fn columns(&self) -> &[Column] {
        match self {
            Self::Count => &[],
            Self::Value(column) => std::slice::from_ref(column),
            Self::Array(columns) => columns,
        }
    }
}

#[derive(Clone, PartialEq)]
pub enum Column {
    Id,
    Cas,
    /// `TOSTRING` of the CAS.
    CasText,
    Expiration,
    Field(Vec<String>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Comparison {
    Greater,
    GreaterOrEqual,
    Less,
    LessOrEqual,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Ascending,
    Descending,
}

pub enum Operand {
    Literal(Value),
    Parameter(String),
}

impl Operand {
    /// `parameters` holds each named parameter under its name, `$` included.
    pub fn resolve<'a>(&'a self, parameters: &'a Map<String, Value>) -> Option<&'a Value> {
        match self {
            Self::Literal(value) => Some(value),
            Self::Parameter(name) => parameters.get(&format!("${name}")),
        }
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Literal(value) => write!(f, "{value}"),
            Self::Parameter(name) => write!(f, "${name}"),
        }
    }
}

#[derive(Clone)]
pub struct Index {
    pub name: String,
    /// Empty for a primary index.
    pub keys: Vec<Column>,
    /// The index is partial: `WHERE META().id LIKE 'prefix%'`.
    pub key_prefix: Option<String>,
    /// Its leading key is `META().id DESC`.
    pub is_descending: bool,
}

impl Index {
    pub fn primary(name: Option<String>) -> Self {
        Self {
            name: name.unwrap_or_else(|| "#primary".into()),
            keys: Vec::new(),
            key_prefix: None,
            is_descending: false,
        }
    }

    pub fn covering(fields: &[&str]) -> Self {
        let fields = fields.iter().map(|path| Column::Field(path.split('.').map(String::from).collect()));
        let keys = [Column::Id, Column::Cas, Column::Expiration].into_iter().chain(fields).collect();
        Self { keys, ..Self::primary(Some("ix_trueup".into())) }
    }

    pub fn is_primary(&self) -> bool {
        self.keys.is_empty()
    }

    /// Whether the column can be computed from this index's entries alone.
    pub fn contains_column(&self, column: &Column) -> bool {
        *column == Column::Id
            || self.keys.iter().any(|key| match (key, column) {
                (Column::Cas, Column::CasText) => true,
                (Column::Field(indexed), Column::Field(requested)) => requested.starts_with(indexed),
                _ => key == column,
            })
    }
}
