-- The state of each relation. tracked_relations.sql is appended.
select
    c.oid,
    c.oid::regclass::text as name,
    c.relname::text as unqualified_name,
    format('%s.%I', c.relnamespace::regnamespace, c.relname) as qualified_name,
    c.relkind::text as kind,
    c.relispartition as is_partition,
    c.relpersistence = 'p' as is_logged,
    case when c.relrowsecurity then array(
        select polname::text from pg_policy where polrelid = c.oid and polcmd in ('r', '*') order by 1
    ) end as policies,
    (
        -- In older releases, a plain role may not read pg_subscription.oid.
        select min(subname::text)
        from pg_subscription_rel r join pg_stat_subscription s on s.subid = r.srsubid
        where r.srrelid = c.oid or r.srrelid in (select relid from pg_partition_ancestors(c.oid))
    ) as subscription,
    c.relfilenode as file_node,
    c.reltablespace as tablespace,
    coalesce(c.relkind = 'r' and pg_relation_size(c.oid) > 0, false) as has_blocks,
    c.reltuples > 0 as has_counted_rows,
    concat_ws(' ', c.relpersistence, c.relam, c.column_versions) as storage_version,
    concat_ws(' ', c.class_version, c.function_versions, c.composite_type_versions, c.rule_versions) as version,
    exists (
        select from pg_class d
        where d.oid = any(c.reltoastrelid || array(select indexrelid from pg_index where indrelid = c.oid))
            and d.relfilenode::int8 - c.relfilenode::int8 in (1, 2)
    ) as has_adjacent_file,
    has_table_privilege(c.oid, 'select') and has_schema_privilege(c.relnamespace, 'usage')
        and not row_security_active(c.oid) as is_readable
