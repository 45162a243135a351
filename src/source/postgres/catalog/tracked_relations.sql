-- The `from` clause of fingerprint.sql and relations.sql: the relations in $1 and among this session's locks.
-- The OIDs below 16384 are the system's. The planner inlines it, so an array is computed only where it is used.
from (
    select
        r.*,
        r.xmin as class_version,
        array(
            select xmin::text from pg_attribute where attrelid = r.oid and attnum > 0 order by attnum
        ) as column_versions,
        array(
            select xmin::text from pg_attribute
            where attrelid = any(array(
                select (select typrelid from pg_type where oid = a.atttypid)
                from pg_attribute a where a.attrelid = r.oid and a.atttypid >= 16384
            ))
            order by attrelid, attnum
        ) as composite_type_versions,
        array(select xmin::text from pg_rewrite where ev_class = r.oid order by oid) as rule_versions,
        array(
            select (select xmin::text from pg_proc where oid = d.refobjid)
            from pg_depend d
            where d.classid = 'pg_rewrite'::regclass and d.refclassid = 'pg_proc'::regclass
                and d.objid = any(array(select oid from pg_rewrite where ev_class = r.oid))
            order by d.refobjid
        ) as function_versions
    from pg_class r
) c
where c.oid = any($1 || array(select relation from pg_locks where pid = pg_backend_pid() and relation >= 16384))
    and c.relkind not in ('i', 'I', 't', 'S', 'c')
