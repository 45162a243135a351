//! Renders a plan as `EXPLAIN` does.

use serde_json::{Value, json};

use super::plan::{Access, Plan};
use super::statement::{Column, Comparison, Index, Order, Projection, Select};

pub fn explain_select(select: &Select, plan: &Plan) -> Value {
    let explainer = Explainer { select, plan };
    let mut children = vec![explainer.build_scan()];
    if plan.needs_fetch {
        children.push(explainer.build_keyspace_operator("Fetch"));
    }
    let per_row = explainer.build_filter().into_iter().chain([explainer.build_projection()]).collect();
    children.push(json!({"#operator": "Parallel", "~child": build_sequence(per_row)}));

    let mut after = Vec::new();
    if explainer.needs_sort() {
        let mut term = json!({"expr": explainer.format_column_access(&Column::Id)});
        if select.order == Some(Order::Descending) {
            term["desc"] = json!("\"desc\"");
        }
        after.push(json!({"#operator": "Order", "sort_terms": [term]}));
        after.extend(select.offset.iter().map(|n| json!({"#operator": "Offset", "expr": n.to_string()})));
    }
    after.extend(select.limit.iter().map(|n| json!({"#operator": "Limit", "expr": n.to_string()})));
    if after.is_empty() {
        return build_sequence(children);
    }
    after.insert(0, build_sequence(children));
    build_sequence(after)
}

fn build_sequence(children: Vec<Value>) -> Value {
    json!({"#operator": "Sequence", "~children": children})
}

struct Explainer<'a> {
    select: &'a Select,
    plan: &'a Plan,
}

impl Explainer<'_> {
    /// An index is read forwards only, so the opposite order costs a sort of the whole range.
    fn needs_sort(&self) -> bool {
        let is_descending = matches!(&self.plan.access, Access::Range(index) if index.is_descending);
        self.select.order.is_some_and(|order| (order == Order::Descending) != is_descending)
    }

    fn build_scan(&self) -> Value {
        let (operator, index, using) = match &self.plan.access {
            Access::Count => return self.build_keyspace_operator("CountScan"),
            Access::Range(index) => ("IndexScan3", index.name.as_str(), "gsi"),
            Access::Primary(index) => ("PrimaryScan3", index.name.as_str(), "gsi"),
            Access::Sequential => ("PrimaryScan3", "#sequentialscan", "sequentialscan"),
        };
        let mut scan = self.build_keyspace_operator(operator);
        scan["index"] = json!(index);
        scan["using"] = json!(using);
        scan["index_projection"] = json!({"primary_key": true});
        if let Access::Range(index) = &self.plan.access {
            scan["index_id"] = json!(format!("{:016x}", crc32fast::hash(index.name.as_bytes())));
            scan["spans"] = json!([{"exact": true, "range": [self.build_range()]}]);
            if !self.plan.needs_fetch {
                scan["covers"] = self.build_covers(index);
            }
        }
        if self.select.order.is_some() && !self.needs_sort() {
            scan["index_order"] = json!([{"keypos": 0}]);
        }
        for (name, operand) in [("limit", &self.select.limit), ("offset", &self.select.offset)] {
            if let Some(operand) = operand.as_ref().filter(|_| !self.needs_sort()) {
                scan[name] = json!(operand.to_string());
            }
        }
        scan
    }

    /// Every key of the index, and then the document's key, which is the last key of each entry.
    fn build_covers(&self, index: &Index) -> Value {
        index
            .keys
            .iter()
            .chain([&Column::Id])
            .map(|key| format!("cover ({})", self.format_column(key)))
            .collect()
    }

    /// `inclusion` has bit 0 for an inclusive low bound, and bit 1 for an inclusive high one.
    fn build_range(&self) -> Value {
        let mut range = json!({"index_key": "(meta().`id`)"});
        let mut inclusion = 0;
        for (comparison, operand) in &self.select.conditions {
            let (end, bit) = match comparison {
                Comparison::Greater => ("low", 0),
                Comparison::GreaterOrEqual => ("low", 1),
                Comparison::Less => ("high", 0),
                Comparison::LessOrEqual => ("high", 2),
            };
            range[end] = json!(operand.to_string());
            inclusion |= bit;
        }
        range["inclusion"] = json!(inclusion);
        range
    }

    fn build_filter(&self) -> Option<Value> {
        let key = self.format_column_access(&Column::Id);
        let terms = self.select.conditions.iter().map(|(comparison, operand)| match comparison {
            Comparison::Greater => format!("({operand} < {key})"),
            Comparison::GreaterOrEqual => format!("({operand} <= {key})"),
            Comparison::Less => format!("({key} < {operand})"),
            Comparison::LessOrEqual => format!("({key} <= {operand})"),
        });
        let condition = terms.reduce(|left, right| format!("({left} and {right})"))?;
        Some(json!({"#operator": "Filter", "condition": condition}))
    }

    fn build_projection(&self) -> Value {
        let expression = match &self.select.projection {
            Projection::Count => "count(*)".into(),
            Projection::Value(column) => self.format_column_access(column),
            Projection::Array(columns) => {
                let columns: Vec<String> =
                    columns.iter().map(|column| self.format_column_access(column)).collect();
                format!("[{}]", columns.join(", "))
            }
        };
        json!({"#operator": "InitialProject", "raw": true, "result_terms": [{"expr": expression}]})
    }

    fn build_keyspace_operator(&self, operator: &str) -> Value {
        let [bucket, scope, collection] = &self.select.keyspace;
        json!({
            "#operator": operator, "as": self.select.alias, "namespace": "default",
            "bucket": bucket, "scope": scope, "keyspace": collection,
        })
    }

    /// The column as the operators after the scan see it.
    fn format_column_access(&self, column: &Column) -> String {
        let is_covered = matches!(self.plan.access, Access::Range(_)) && !self.plan.needs_fetch;
        match column {
            Column::CasText => format!("to_string({})", self.format_column_access(&Column::Cas)),
            _ if is_covered => format!("cover ({})", self.format_column(column)),
            _ => self.format_column(column),
        }
    }

    fn format_column(&self, column: &Column) -> String {
        let alias = format!("`{}`", self.select.alias);
        match column {
            Column::Id => format!("(meta({alias}).`id`)"),
            Column::Cas => format!("(meta({alias}).`cas`)"),
            Column::CasText => format!("to_string({})", self.format_column(&Column::Cas)),
            Column::Expiration => format!("(meta({alias}).`expiration`)"),
            Column::Field(path) => path.iter().fold(alias, |parent, name| format!("({parent}.`{name}`)")),
        }
    }
}
