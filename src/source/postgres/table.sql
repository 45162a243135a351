-- Finds a table or a view by the first of three names that exists.
select
    c.oid::regclass::text as name,
    c.relkind in ('r', 'm', 'p') as is_table,
    -- A range of blocks is cheap to read from release 14. A foreign table or another access method may have no
    -- system columns. Neither has a compressed TimescaleDB chunk, which looks like an ordinary child table.
    current_setting('server_version_num')::int >= 140000
        and has_table_privilege(c.oid, 'select')
        and not (c.relkind = 'r' and c.relhassubclass and exists (select from pg_extension where extname = 'timescaledb'))
        and not exists (
            with recursive tree (relid) as (
                select c.oid union select inhrelid from pg_inherits join tree on inhparent = relid
            )
            select from tree join pg_class m on m.oid = relid left join pg_am a on a.oid = m.relam
            where (m.relkind = 'p' or m.relkind in ('r', 'm') and a.amname = 'heap') is not true
        ) as has_block_ranges,
    c.relkind = 'r' and c.relhassubclass as has_child_tables,
    array(
        select quote_ident(attname) from pg_attribute
        where attrelid = c.oid and attnum > 0 and not attisdropped and has_column_privilege(c.oid, attnum, 'select')
        order by attnum
    ) as readable_columns,
    array(
        select attname::text from pg_attribute
        where attrelid = c.oid and attnum > 0 and not attisdropped and not has_column_privilege(c.oid, attnum, 'select')
        order by attnum
    ) as hidden_columns
from pg_class c
where c.oid = coalesce(to_regclass($1), to_regclass($2), to_regclass($3))
