//! Chooses how a `SELECT` reads its keys.

use super::statement::{Column, Index, Projection, Select};

pub enum Access {
    /// The data service's own count, for `COUNT(*)` with no `WHERE`.
    Count,
    /// A range of an index that leads with the key.
    Range(Index),
    /// All of the primary index.
    Primary(Index),
    /// The data service's keys, with no index.
    Sequential,
}

pub struct Plan {
    pub access: Access,
    /// Whether each key's document is read, because the keys' source lacks a column.
    pub needs_fetch: bool,
}

impl Plan {
    /// A secondary index serves only a statement with a condition on its leading key.
    pub fn choose(select: &Select, indexes: &[Index], sequential_scan: bool) -> Option<Self> {
        let columns = select.projection.columns();
        let is_bounded = !select.conditions.is_empty();
        if !is_bounded && matches!(select.projection, Projection::Count) {
            return Some(Self { access: Access::Count, needs_fetch: false });
        }
        let covers = |index: &Index| columns.iter().all(|column| index.contains_column(column));
        let best = indexes
            .iter()
            .filter(|index| index.is_primary() || is_bounded && index.keys[0] == Column::Id)
            .min_by_key(|index| (!covers(index), index.is_primary(), index.keys.len()));
        Some(match best {
            Some(index) if is_bounded => {
                Self { access: Access::Range(index.clone()), needs_fetch: !covers(index) }
            }
            Some(index) => Self { access: Access::Primary(index.clone()), needs_fetch: !covers(index) },
            None if sequential_scan => Self {
                access: Access::Sequential,
                needs_fetch: columns.iter().any(|column| *column != Column::Id),
            },
            None => return None,
        })
    }

    /// Whether the plan reads the index service, which may lag.
    pub fn uses_index(&self) -> bool {
        matches!(self.access, Access::Range(_) | Access::Primary(_))
    }
}
