-- Runs after each read, in its transaction. The fingerprint changes with the storage, the columns, the name or
-- the definition of a relation, with the functions that a view calls directly, and with the attributes of a
-- column's composite type. tracked_relations.sql is appended.
select
    coalesce(string_agg(concat_ws(
        ' ', c.oid, c.class_version, c.relnamespace::regnamespace,
        c.relkind = 'r' and pg_relation_size(c.oid) > 0,
        case when not c.relispartition or cardinality($1) = 1 then c.column_versions end,
        c.rule_versions,
        c.function_versions,
        case when not c.relispartition or cardinality($1) = 1 then c.composite_type_versions end,
        array(select srsubid from pg_subscription_rel where srrelid = c.oid order by 1)
    ), ',' order by c.oid), '') as fingerprint,
    coalesce(array_agg(c.oid), '{}') as oids,
    txid_current_snapshot()::text as snapshot
