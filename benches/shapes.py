"""Documents of other shapes than the catalog's, and ways for them to drift. Each is SQL over the number `n`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    """`doc` gives compact JSON text, so that the index's bytes differ from those of the table's jsonb."""

    name: str
    docs: int
    doc: str
    key: str = "'doc::' || lpad(n::text, 9, '0')"
    shards: int = 2


@dataclass(frozen=True)
class Drift:
    """`kind` gives a kind of finding, `unchanged` or null."""

    name: str
    kind: str


def build_string_agg(count: int, part: str, separator: str) -> str:
    return f"(select string_agg({part}, '{separator}') from generate_series(1, {count}) i)"


WORD = "md5(n || '-' || i)"
SMALL = """'{"stock":' || n % 500 || ',"name":"' || md5(n::text) || '","price":' || n % 997 || '.25,"seller":"s' || n % 5000
    || '","tags":["a","b"]}'"""
ORDINARY = f"""'{{"text":"' || {build_string_agg(20, WORD, " ")} || '","product":' || {SMALL} || '}}'"""
LINE = f"""'{{"sku":"' || {WORD} || '","quantity":' || i || ',"price":' || i || '.25,"note":"as on the last order"}}'"""
LEVEL = """'{"level":' || n + i || ',"children":['"""
LONG_FIELD = f"""'"' || repeat('attribute_', 15) || i || '":"' || {WORD} || '"'"""

# About 100 MB each.
TINY = Shape("tiny", 1_000_000, SMALL)
HUGE = Shape("huge", 2_000, f"""'{{"lines":[' || {build_string_agg(480, LINE, ",")} || ']}}'""")
DEEP = Shape("deep", 80_000, f"{build_string_agg(40, LEVEL, '')} || {SMALL} || repeat(']}}', 40)")
LONG_KEYS = Shape("long_keys", 70_000, f"'{{' || {build_string_agg(5, LONG_FIELD, ',')} || '}}'", key="repeat('tenant::', 55) || n")
USUAL = Shape("usual", 125_000, ORDINARY)
ONE_SHARD = Shape("one_shard", 125_000, ORDINARY, shards=1)
MANY_SHARDS = Shape("many_shards", 125_000, ORDINARY, shards=24)

TEN_MILLION = Shape("ten_million", 10_000_000, SMALL)

KINDS = "(array['missing', 'orphaned', 'stale', 'mismatched'])"
CLEAN = Drift("clean", "null::text")
LIGHT = Drift("light", f"{KINDS}[n % 4000]")
HEAVY = Drift("heavy", "case when n % 10 < 3 then 'stale' end")
UNCHANGED = Drift("unchanged", f"coalesce({LIGHT.kind}, case when n % 2 = 0 then 'unchanged' end)")
TOTAL = Drift("total", "'stale'::text")
