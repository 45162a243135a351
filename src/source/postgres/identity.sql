-- Everything that can change a row's value without changing its xmin. Returns no row if that cannot be
-- determined: a policy may hide any row, and a child table may be foreign.
select concat_ws(
    ' ',
    (select system_identifier from pg_control_system()),
    -- The checkpoint names the old timeline for a while after a promotion.
    case
        when pg_is_in_recovery() then (select timeline_id::int8 from pg_control_checkpoint())
        else ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int8
    end,
    (select oid from pg_database where datname = current_database()),
    c.oid,
    (
        select array_agg((attnum, attname, atttypid, atttypmod, attmissingval, attgenerated) order by attnum)
        from pg_attribute
        where attrelid = c.oid and attnum > 0 and not attisdropped
    ),
    (
        select array_agg(pg_get_expr(adbin, adrelid) order by adnum)
        from pg_attrdef join pg_attribute on (attrelid, attnum) = (adrelid, adnum)
        where adrelid = c.oid and attgenerated <> ''
    ),
    (
        select array_agg((e.oid, enumlabel) order by e.oid)
        from pg_enum e join pg_type t on enumtypid in (t.oid, t.typelem, t.typbasetype)
        where t.oid in (select atttypid from pg_attribute where attrelid = c.oid)
    )
)
from pg_class c
where c.oid = $1::regclass and not relrowsecurity and (relkind = 'p' or not relhassubclass)
