//! Parses the statement family in the README. All other SQL++ is a syntax error.

use super::error::QueryError;
use super::lexer::{Token, tokenize};
use super::statement::{Column, Comparison, Index, Operand, Order, Projection, Select, Statement};
use crate::cluster::DEFAULT_NAME;

/// The SQL++ reserved words that the grammar uses, or that are likely to be used as names.
const RESERVED: &str = "AND AS ASC BUCKET BY COLLECTION CREATE DESC EXISTS EXPLAIN FROM GROUP IF \
    INDEX KEY LIMIT NOT OFFSET ON ORDER PRIMARY RAW SCOPE SELECT USER VALUE WHERE";

type Parsed<T> = Result<T, QueryError>;

pub fn parse_statement(text: &str) -> Parsed<Statement> {
    let mut parser = Parser { tokens: tokenize(text)?, position: 0, aliases: Vec::new() };
    let statement = if parser.accept("CREATE COLLECTION") {
        Statement::CreateCollection(parser.parse_keyspace()?.0)
    } else if parser.accept("DROP COLLECTION") {
        Statement::DropCollection(parser.parse_keyspace()?.0)
    } else if parser.accept("CREATE") {
        parser.parse_create_index()?
    } else if parser.accept("EXPLAIN") {
        Statement::Explain(parser.parse_select()?)
    } else {
        Statement::Select(parser.parse_select()?)
    };
    parser.accept(";");
    if parser.peek().is_some() { Err(parser.build_syntax_error()) } else { Ok(statement) }
}

struct Parser {
    tokens: Vec<Token>,
    position: usize,
    /// The aliases that columns used, to be checked against the one that `FROM` declares.
    aliases: Vec<String>,
}

/// Columns start with an alias in a `SELECT`, and never in an index's definition.
#[derive(Clone, Copy, PartialEq)]
enum Context {
    Select,
    Index,
}

impl Parser {
    fn parse_select(&mut self) -> Parsed<Select> {
        self.expect("SELECT RAW")?;
        let projection = self.parse_projection()?;
        self.expect("FROM")?;
        let (keyspace, last_name) = self.parse_keyspace()?;
        let alias =
            if self.accept("AS") { self.parse_name()? } else { self.parse_name().unwrap_or(last_name) };
        let conditions =
            if self.accept("WHERE") { self.parse_list("AND", Self::parse_condition)? } else { Vec::new() };
        let lists_rows = !matches!(projection, Projection::Count);
        let order = (lists_rows && self.accept("ORDER BY")).then(|| self.parse_order()).transpose()?;
        let limit = (lists_rows && self.accept("LIMIT")).then(|| self.parse_operand()).transpose()?;
        let offset = (lists_rows && self.accept("OFFSET")).then(|| self.parse_operand()).transpose()?;
        if let Some(other) = self.aliases.iter().find(|used| **used != alias) {
            return Err(QueryError::syntax(other));
        }
        Ok(Select { projection, keyspace, alias, conditions, order, limit, offset })
    }

    fn parse_create_index(&mut self) -> Parsed<Statement> {
        let is_primary = self.accept("PRIMARY");
        self.expect("INDEX")?;
        let name = if is_primary { self.parse_name().ok() } else { Some(self.parse_name()?) };
        let if_not_exists = self.accept("IF NOT EXISTS");
        self.expect("ON")?;
        let (keyspace, _) = self.parse_keyspace()?;
        let mut index = Index::primary(name);
        if !is_primary {
            self.expect("(")?;
            index.keys = self.parse_list(",", |parser| parser.parse_column(Context::Index))?;
            self.expect(")")?;
        }
        Ok(Statement::CreateIndex { keyspace, index, if_not_exists })
    }

    fn parse_projection(&mut self) -> Parsed<Projection> {
        if self.accept("COUNT ( * )") {
            return Ok(Projection::Count);
        }
        if !self.accept("[") {
            return self.expect_key().map(|()| Projection::Value(Column::Id));
        }
        let columns = self.parse_list(",", |parser| parser.parse_column(Context::Select))?;
        self.expect("]")?;
        Ok(Projection::Array(columns))
    }

    fn parse_column(&mut self, within: Context) -> Parsed<Column> {
        if self.accept("TOSTRING (") || self.accept("TO_STRING (") {
            self.expect_column(Column::Cas, within)?;
            self.expect(")")?;
            return Ok(Column::CasText);
        }
        if self.accept("META (") {
            return self.parse_meta(within);
        }
        if within == Context::Select {
            self.parse_alias()?;
            self.expect(".")?;
        }
        self.parse_list(".", Self::parse_name).map(Column::Field)
    }

    fn parse_meta(&mut self, within: Context) -> Parsed<Column> {
        if !self.accept(")") {
            if within == Context::Select {
                self.parse_alias()?;
            }
            self.expect(")")?;
        }
        self.expect(".")?;
        match self.parse_name()?.as_str() {
            "id" => Ok(Column::Id),
            "cas" => Ok(Column::Cas),
            "expiration" => Ok(Column::Expiration),
            other => Err(QueryError::syntax(other)),
        }
    }

    fn expect_column(&mut self, column: Column, within: Context) -> Parsed<()> {
        let wrong = self.build_syntax_error();
        self.expect("META (")?;
        if self.parse_meta(within)? == column { Ok(()) } else { Err(wrong) }
    }

    fn expect_key(&mut self) -> Parsed<()> {
        self.expect_column(Column::Id, Context::Select)
    }

    fn parse_alias(&mut self) -> Parsed<()> {
        self.parse_name().map(|alias| self.aliases.push(alias))
    }

    /// The full path, and the last name written, which is the alias unless one follows.
    fn parse_keyspace(&mut self) -> Parsed<([String; 3], String)> {
        match self.parse_list(".", Self::parse_name)?.as_slice() {
            [bucket] => Ok(([bucket, DEFAULT_NAME, DEFAULT_NAME].map(String::from), bucket.clone())),
            [bucket, scope, name] => Ok(([bucket, scope, name].map(String::from), name.clone())),
            _ => Err(self.build_syntax_error()),
        }
    }

    fn parse_condition(&mut self) -> Parsed<(Comparison, Operand)> {
        use Comparison::{Greater, GreaterOrEqual, Less, LessOrEqual};
        self.expect_key()?;
        let comparisons = [(">", Greater), (">=", GreaterOrEqual), ("<", Less), ("<=", LessOrEqual)];
        let found = comparisons.into_iter().find(|(symbol, _)| self.accept(symbol));
        Ok((found.ok_or_else(|| self.build_syntax_error())?.1, self.parse_operand()?))
    }

    fn parse_order(&mut self) -> Parsed<Order> {
        self.expect_key()?;
        if self.accept("DESC") {
            return Ok(Order::Descending);
        }
        self.accept("ASC");
        Ok(Order::Ascending)
    }

    fn parse_operand(&mut self) -> Parsed<Operand> {
        let operand = match self.peek() {
            Some(Token::Parameter(name)) => Operand::Parameter(name.clone()),
            Some(Token::Text(text)) => Operand::Literal(text.as_str().into()),
            Some(Token::Number(number)) => Operand::Literal((*number).into()),
            _ => return Err(self.build_syntax_error()),
        };
        self.position += 1;
        Ok(operand)
    }

    /// Consumes nothing when it fails.
    fn parse_name(&mut self) -> Parsed<String> {
        let is_reserved = |word: &str| RESERVED.split(' ').any(|known| known.eq_ignore_ascii_case(word));
        let name = match self.peek() {
            Some(Token::Quoted(name)) => name.clone(),
            Some(Token::Word(word)) if !is_reserved(word) => word.clone(),
            _ => return Err(self.build_syntax_error()),
        };
        self.position += 1;
        Ok(name)
    }

    fn parse_list<T>(&mut self, separator: &str, item: impl Fn(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.accept(separator) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Consumes all of these space-separated keywords and symbols, or none.
    fn accept(&mut self, phrase: &str) -> bool {
        let mut position = self.position;
        for expected in phrase.split(' ') {
            match self.tokens.get(position) {
                Some(Token::Word(word)) if word.eq_ignore_ascii_case(expected) => position += 1,
                Some(Token::Symbol(symbol)) if *symbol == expected => position += 1,
                _ => return false,
            }
        }
        self.position = position;
        true
    }

    fn expect(&mut self, phrase: &str) -> Parsed<()> {
        if self.accept(phrase) { Ok(()) } else { Err(self.build_syntax_error()) }
    }

    fn peek(&self) -> Option<&Token> {
        self.tokens.get(self.position)
    }

    fn build_syntax_error(&self) -> QueryError {
        QueryError::syntax(&self.peek().map_or("end of input".into(), |token| format!("{token:?}")))
    }
}
