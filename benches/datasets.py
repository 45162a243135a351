"""Loads the benchmarks' data, unless the servers still hold it from an earlier run.

Each data set is given as a directory for harness.py. Its table and its alias share a name that begins with `bench_`.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import catalog
import indexing
import orjson
import psycopg
import requests
import shapes
import xxhash
from psycopg import sql
from shapes import Drift, Shape

BODY_BYTES = 4_000_000


@dataclass(frozen=True)
class Dataset:
    name: str
    directory: Path
    docs: int

    @property
    def job(self) -> Path:
        return self.directory / "job.toml"

    def with_job(self, edit: Callable[[str], str]) -> "Dataset":
        directory = Path(tempfile.mkdtemp(dir=self.directory))
        (directory / "job.toml").write_text(edit(self.job.read_text()))
        (directory / "injected.json").symlink_to(self.directory / "injected.json")
        return Dataset(self.name, directory, self.docs)


class Datasets:
    def __init__(self, pg: str, es: str, scale: float, temp_directory: Path) -> None:
        self.pg, self.es, self.scale, self.temp_directory = pg, es, scale, temp_directory
        self.db = psycopg.connect(pg, autocommit=True)
        self.db.execute("create table if not exists bench_loaded (name text primary key, definition text, injected bytea)")

    def scale_count(self, docs: int) -> int:
        return max(10, round(docs * self.scale))

    def catalog(self, label: str, docs: int) -> Dataset:
        name = f"bench_{label}_{docs}"
        injected_drift = self.load_once(name, Path(catalog.__file__).read_text(), lambda: catalog.load(self.pg, self.es, name, docs, 1, 2, 50))
        return self.dataset(name, docs, injected_drift)

    def load_shape(self, shape: Shape, drift: Drift = shapes.LIGHT) -> Dataset:
        """One index serves every drift of a shape, which is why the drift is made in the table."""
        docs = self.scale_count(shape.docs)
        index, name = f"bench_{shape.name}_{docs}", f"bench_{shape.name}_{docs}_{drift.name}"
        self.load_once(index, repr(shape), lambda: self.load_index(index, shape, docs))
        injected_drift = self.load_once(name, repr((shape, drift)), lambda: self.load_table(name, index, shape, drift, docs))
        return self.dataset(name, docs, injected_drift)

    def load_once(self, name: str, definition: str, load: Callable[[], dict[str, str] | None]) -> bytes:
        """Returns the injected drift as JSON. The record comes last, so that an interrupted load is repeated."""
        definition = xxhash.xxh3_64_hexdigest(definition.encode())
        stored = self.db.execute("select injected from bench_loaded where name = %s and definition = %s", [name, definition]).fetchone()
        if stored and requests.head(f"{self.es}/{name}").ok:
            return stored[0]
        print(f"==> Loading {name}", end="", file=sys.stderr, flush=True)
        start = time.perf_counter()
        self.db.execute("delete from bench_loaded where name = %s", [name])
        injected_drift = orjson.dumps(load() or {})
        self.db.execute("checkpoint")
        self.db.execute("insert into bench_loaded values (%s, %s, %s)", [name, definition, injected_drift])
        print(f": {time.perf_counter() - start:.0f} s", file=sys.stderr)
        return injected_drift

    def dataset(self, name: str, docs: int, injected_drift: bytes) -> Dataset:
        data = Dataset(name, Path(tempfile.mkdtemp(dir=self.temp_directory)), docs)
        data.job.write_text(catalog.JOB.format(name=name, pg=self.pg, es=self.es))
        (data.directory / "injected.json").write_bytes(injected_drift)
        return data

    def load_index(self, name: str, shape: Shape, docs: int) -> None:
        """PostgreSQL writes the requests, and the index keeps only `_source`: both are much the cheapest way."""
        lines = f"""'{{"index":{{"_id":"' || {shape.key} || E'","version":2,"version_type":"external"}}}}\\n' || {shape.doc} || E'\\n'"""

        def body(first: int, last: int) -> bytes:
            select = f"select convert_to(string_agg({lines}, ''), 'utf8') from generate_series({first}, {last}) n"
            return self.db.execute(select, binary=True).fetchall()[0][0]

        step = BODY_BYTES // len(body(1, 1))
        bodies = (body(first, min(first + step - 1, docs)) for first in range(1, docs + 1, step))
        indexing.create_and_load(self.es, name, shape.shards, {"enabled": False}, bodies)

    def load_table(self, name: str, index: str, shape: Shape, drift: Drift, docs: int) -> dict[str, str]:
        """Drift in every document is too much to list, so its benchmark checks the result itself."""
        numbers = f"(select n, {drift.kind} as kind from generate_series(1, {docs}) n) numbers"
        doc = f"({shape.doc})::jsonb"
        # A missing document is a second row, under an id that the index lacks.
        new_key = f"{shape.key} || '+'"
        self.db.execute(f"""
            drop table if exists {name};
            create table {name} as
            select {shape.key} as id,
                   case when kind in ('stale', 'unchanged') then 3 else 2 end::bigint as version,
                   case when kind in ('stale', 'mismatched') then {doc} || '{{"changed":true}}' else {doc} end as doc
            from {numbers} where kind is distinct from 'orphaned'
            union all select {new_key}, 2, {doc} from {numbers} where kind = 'missing';
            alter table {name} add primary key (id)""")
        self.db.execute(f"vacuum analyze {name}")
        requests.put(f"{self.es}/{index}-1/_alias/{name}").raise_for_status()
        if drift == shapes.TOTAL:
            return {}
        injected_drift = f"select case when kind = 'missing' then {new_key} else {shape.key} end, kind from {numbers} where kind <> 'unchanged'"
        return dict(self.db.execute(injected_drift).fetchall())

    def change(self, data: Dataset, count: int, excluded_ids: list[str]) -> list[bytes]:
        """Updates rows all over a catalog's table, and gives the _bulk bodies that would carry that to the index."""
        rows = self.db.execute(
            f"""update {data.name} set version = version + 1, doc = jsonb_set(doc, '{{stock}}', to_jsonb((doc->>'stock')::int + 1))
                where id in (select id from {data.name} where id <> all(%s::text[]) order by random() limit %s)
                returning id, version, doc::text""",
            [excluded_ids, count],
        ).fetchall()
        self.db.execute(f"vacuum {data.name}")
        lines = (b"%b\n%b\n" % (indexing.format_action(key, version), doc.encode()) for key, version, doc in rows)
        return list(join_lines(lines, catalog.BATCH))

    def export(self, data: Dataset) -> Dataset:
        """The same job, with its table as an NDJSON file."""
        path = data.directory / "export.ndjson"
        select = sql.SQL("copy (select to_json(t) from {} t) to stdout").format(sql.Identifier(data.name))
        with path.open("wb") as file, self.db.cursor().copy(select) as copy:
            file.writelines(copy)
        table = f'kind = "postgres"\nurl = "{self.pg}"\ntable = "{data.name}"'
        return data.with_job(lambda job: job.replace(table, f'kind = "file"\npath = "{path}"'))

    def drop(self) -> None:
        for (name,) in self.db.execute("select name from bench_loaded").fetchall():
            catalog.drop(self.pg, self.es, name)
        self.db.execute("drop table bench_loaded")


def join_lines(lines: Iterator[bytes], count: int) -> Iterator[bytes]:
    while body := b"".join(islice(lines, count)):
        yield body
