"""What a team would run instead, on a job written by catalog.py. Prints the drifted ids, one a line.

plain  the usual script: the client's scan helper, a server-side cursor and a dict
tuned  the same in one process per shard and table part, with orjson and XXH3
floor  reads the same bytes from both servers and drops them; prints its own seconds

The peers do no recheck, check no shard and write no report, which favours them.
"""

import argparse
import gc
import hashlib
import json
import os
import subprocess
import time
import tomllib
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import orjson
import psycopg
import requests
import xxhash

PAGE = 5_000
CORES = os.cpu_count() or 2


def read_pages(es: str, index: str, shard: int, full: bool, stamp_field: str | None = None, size: int = PAGE) -> Iterator[bytes]:
    http = requests.Session()
    http.headers.update({"accept-encoding": "identity", "content-type": "application/json"})
    pit = http.post(f"{es}/{index}/_search/point_in_time?keep_alive=5m&preference=_shards:{shard}").json()["pit_id"]
    body = {"size": size, "pit": {"id": pit}, "sort": ["_doc"], "track_total_hits": False}
    if not full:
        body["_source"] = False
        body |= {"docvalue_fields": [stamp_field]} if stamp_field else {"version": True}
    while True:
        reply = http.post(f"{es}/_search", data=orjson.dumps(body), stream=True)
        reply.raise_for_status()
        page = reply.raw.read()
        last = page.rfind(b'"sort":[')
        if last < 0:
            break
        yield page
        body["search_after"] = orjson.loads(page[last + 7 : page.index(b"]", last) + 1])
    http.delete(f"{es}/_search/point_in_time", data=orjson.dumps({"pit_id": [pit]}))


def list_shards(es: str, alias: str) -> list[tuple[str, int]]:
    settings = requests.get(f"{es}/{alias}/_settings").json()
    return [(index, n) for index, s in settings.items() for n in range(int(s["settings"]["index"]["number_of_shards"]))]


def build_copy_statements(pg: str, table: str, full: bool) -> list[str]:
    with psycopg.connect(pg) as db:
        step = db.execute("select pg_relation_size(%s) / 8192", [table]).fetchall()[0][0] // CORES + 1
    select = f"select id, {'doc' if full else 'version'} from {table}"
    ranges = [f"ctid >= '({n * step},0)' and ctid < '({(n + 1) * step},0)'" for n in range(CORES)]
    return [f"copy ({select} where {blocks}) to stdout binary" for blocks in ranges]


def hash_document(doc: dict) -> int:
    return xxhash.xxh3_64_intdigest(orjson.dumps(doc, option=orjson.OPT_SORT_KEYS))


def read_shard(es: str, index: str, shard: int, full: bool) -> dict[str, int]:
    gc.disable()
    hits = (hit for page in read_pages(es, index, shard, full) for hit in orjson.loads(page)["hits"]["hits"])
    return {hit["_id"]: hash_document(hit["_source"]) if full else hit["_version"] for hit in hits}


def read_rows(pg: str, statement: str, full: bool) -> dict[str, int]:
    gc.disable()
    with psycopg.connect(pg) as db, db.cursor().copy(statement) as copy:
        copy.set_types(["text", "bytea" if full else "int8"])
        if full:  # Binary jsonb is one version byte followed by the text.
            return {key: hash_document(orjson.loads(doc[1:])) for key, doc in copy.rows()}
        return dict(copy.rows())


def plain(pg: str, es: str, name: str, full: bool) -> list[str]:
    from opensearchpy import OpenSearch, helpers

    def hash_value(value: dict | int) -> object:
        return hashlib.md5(json.dumps(value, sort_keys=True).encode()).digest() if full else value

    with psycopg.connect(pg) as db, db.cursor("rows") as rows:
        rows.itersize = PAGE
        rows.execute(f"select id, {'doc' if full else 'version'} from {name}")
        source = {key: hash_value(value) for key, value in rows}
    hits = helpers.scan(OpenSearch(es), index=name, size=PAGE, query={} if full else {"_source": False, "version": True})
    differing = [h["_id"] for h in hits if source.pop(h["_id"], None) != hash_value(h["_source" if full else "_version"])]
    return differing + list(source)


def tuned(pg: str, es: str, name: str, full: bool) -> list[str]:
    gc.disable()
    source: dict[str, int] = {}
    index: dict[str, int] = {}
    with ProcessPoolExecutor(2 * CORES) as pool:
        parts = [(source, pool.submit(read_rows, pg, copy, full)) for copy in build_copy_statements(pg, name, full)]
        parts += [(index, pool.submit(read_shard, es, *shard, full)) for shard in list_shards(es, name)]
        for side, part in parts:
            side.update(part.result())
    return [key for key, digest in index.items() if source.pop(key, None) != digest] + list(source)


def drop_rows(pg: str, statement: str) -> None:
    subprocess.run(["psql", pg, "-qc", statement], stdout=subprocess.DEVNULL, check=True)


def drop_shard(es: str, index: str, shard: int, full: bool) -> None:
    for _ in read_pages(es, index, shard, full):
        pass


def floor(pg: str, es: str, name: str, full: bool) -> list[str]:
    start = time.perf_counter()
    with ThreadPoolExecutor(2 * CORES) as pool:
        reads = [pool.submit(drop_rows, pg, copy) for copy in build_copy_statements(pg, name, full)]
        reads += [pool.submit(drop_shard, es, *shard, full) for shard in list_shards(es, name)]
        for read in reads:
            read.result()
    return [str(time.perf_counter() - start)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", choices=["plain", "tuned", "floor"])
    parser.add_argument("job", type=Path)
    parser.add_argument("--depth", choices=["stamps", "full"], default="full")
    args = parser.parse_args()
    job = tomllib.loads(args.job.read_text())
    peer = {"plain": plain, "tuned": tuned, "floor": floor}[args.peer]
    for key in peer(job["source"]["url"], job["index"]["url"], job["name"], args.depth == "full"):
        print(key)
