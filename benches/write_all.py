"""What a team would run instead of `trueup sync`: it reads each id on standard input and writes it, by the client's bulk API.

PostgreSQL's JSON text is passed on unparsed, and nothing is verified or journaled, which favours it.
"""

import sys
import tomllib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import psycopg
from opensearchpy import OpenSearch, helpers

BATCH = 1_000


def generate_actions(url: str, table: str, alias: str) -> Iterator[dict]:
    with psycopg.connect(url) as db:
        while ids := [line.rstrip("\n") for line in islice(sys.stdin, BATCH)]:
            for key, version, doc in db.execute(f"select id, version, doc::text from {table} where id = any(%s)", [ids]):
                yield {"_index": alias, "_id": key, "version": version, "version_type": "external", "_source": doc}


if __name__ == "__main__":
    job = tomllib.loads(Path(sys.argv[1]).read_text())
    source, index = job["source"], job["index"]
    helpers.bulk(OpenSearch(index["url"], timeout=60), generate_actions(source["url"], source["table"], index["alias"]), chunk_size=BATCH)
