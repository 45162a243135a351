# shellcheck shell=bash
# The demo's catalog as a PostgreSQL table. `scripts/demo` says what each function is for.

# shellcheck disable=SC2034 # Read by scripts/demo.
SOURCE_SERVER=postgresql INDEXER='versioning = "external"'

run_sql() { postgresql_psql --set "table=$NAME"; }

drop_table() { run_sql <<<'DROP TABLE :"table"'; }

source_load() {
    run_sql <<'SQL'
CREATE TABLE :"table" (id text PRIMARY KEY, version bigint, updated_at timestamptz, doc jsonb)
SQL
    # Registered after the CREATE succeeds, so that an existing table is never dropped.
    on_exit drop_table
    run_sql <<'SQL'
INSERT INTO :"table"
SELECT 'p' || lpad(n::text, 5, '0'),
       1 + n % 7,
       now() - interval '1 day' - n * interval '1 minute',
       jsonb_build_object(
           'name', initcap(material || ' ' || item) || ' no. ' || n,
           'price', round(4.99 + n * 37 % 400, 2),
           'stock', n * 13 % 120,
           'seller_id', 's' || n % 250,
           'tags', jsonb_build_array(material, item),
           'size', jsonb_build_object('width_cm', 10 + n % 90, 'height_cm', 5 + n % 140))
FROM generate_series(1, 20000) AS n,
     LATERAL (SELECT (ARRAY['oak', 'steel', 'linen', 'glass', 'cork'])[1 + n % 5] AS material,
                     (ARRAY['lamp', 'shelf', 'stool', 'tray', 'desk', 'vase'])[1 + n % 6] AS item) AS words
SQL
}

source_print_bulk() {
    run_sql <<'SQL'
SELECT jsonb_build_object('index', jsonb_build_object(
           '_id', id, 'version', version, 'version_type', 'external'))::text || E'\n' || doc::text
FROM :"table"
SQL
}

source_inject_drift() {
    log_info "Injecting drift: 12 missing, 8 orphaned, 15 stale, 5 mismatched"
    run_sql <<'SQL'
-- Missing: new products that the indexer did not receive.
INSERT INTO :"table"
SELECT 'p2' || right(id, 4), 1, now() - interval '3 hours', doc FROM :"table" WHERE id BETWEEN 'p00001' AND 'p00012';

-- Orphaned: deletes that it lost.
DELETE FROM :"table" WHERE id BETWEEN 'p05001' AND 'p05008';

-- Stale: price changes that it lost.
UPDATE :"table"
SET version = version + 1,
    updated_at = now() - interval '2 hours',
    doc = doc || jsonb_build_object('price', (doc ->> 'price')::numeric + 5)
WHERE id BETWEEN 'p10001' AND 'p10015';

-- Mismatched: a manual fix that left the version alone, so that only the content shows it.
UPDATE :"table" SET doc = jsonb_set(doc, '{size,width_cm}', '200') WHERE id BETWEEN 'p15001' AND 'p15005';
SQL
}

source_print_job() {
    cat <<JOB
[source]
kind = "postgres"
url = "\${TRUEUP_TEST_POSTGRES}"
table = "$NAME"
id = "id"
document = "doc"
version = "version"
JOB
}
