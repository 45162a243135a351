"""Loads one seeded product catalog into PostgreSQL and a search index, then injects drift."""

import argparse
import datetime as dt
import random
from collections.abc import Iterator
from pathlib import Path

import indexing
import orjson
import psycopg
import requests

LETTERS = "abcçdefgğhıijklmnoöprsştuüvyz"
BATCH = 5_000
MAPPING: dict = {
    "dynamic": "strict",
    "properties": {
        "id": {"type": "keyword"},
        "name": {"type": "text"},
        "description": {"type": "text"},
        "brand": {"type": "keyword"},
        "seller_id": {"type": "keyword"},
        "price": {"type": "double"},
        "stock": {"type": "integer"},
        "tags": {"type": "keyword"},
        "attrs": {"type": "object", "enabled": False},
        "updated_at": {"type": "date"},
    },
}
JOB = """\
name = "{name}"

[source]
kind = "postgres"
url = "{pg}"
table = "{name}"
id = "id"
document = "doc"
version = "version"

[index]
url = "{es}"
alias = "{name}"
versioning = "external"

[compare]
settle = "0s"
"""


def create_product(rng: random.Random, words: list[str], key: str, description_words: int) -> dict:
    updated = dt.datetime.fromtimestamp(1_700_000_000 + rng.randrange(30_000_000), dt.UTC)
    return {
        "id": key,
        "name": " ".join(rng.choices(words, k=5)),
        "description": " ".join(rng.choices(words, k=description_words)),
        "brand": rng.choice(words[:500]),
        "seller_id": f"s{rng.randrange(5_000)}",
        "price": rng.randrange(100, 999_999) / 100,
        "stock": rng.randrange(500),
        "tags": rng.choices(words[:300], k=4),
        "attrs": {name: rng.choice(words) for name in ("color", "size", "material", "origin")},
        "updated_at": updated.isoformat(),
    }


def load(pg: str, es: str, name: str, docs: int, seed: int, shards: int, description_words: int) -> dict[str, str]:
    """Returns the injected drift, id to kind: one document in 4,000 of each of four kinds."""
    rng = random.Random(seed)
    words = ["".join(rng.choices(LETTERS, k=rng.randint(3, 10))) for _ in range(20_000)]
    keys = [f"product::{n:09}" for n in range(docs)]
    rng.shuffle(keys)
    kinds = ["missing", "orphaned", "stale", "mismatched"]
    injected_drift = {key: kinds[n % 4] for n, key in enumerate(rng.sample(keys, max(4, docs // 1_000)))}

    def generate_bodies(db: psycopg.Connection) -> Iterator[bytes]:
        for start in range(0, docs, BATCH):
            lines = []
            with db.cursor().copy(f"copy {name} from stdin") as copy:
                for key in keys[start : start + BATCH]:
                    doc, version, kind = create_product(rng, words, key, description_words), rng.randint(2, 9), injected_drift.get(key)
                    if kind != "orphaned":
                        copy.write_row((key, version, orjson.dumps(doc).decode()))
                    if kind in ("stale", "mismatched"):
                        doc["stock"] += 1
                    if kind != "missing":
                        lines += [indexing.format_action(key, version - (kind == "stale")), orjson.dumps(doc)]
            yield b"\n".join(lines) + b"\n"

    drop(pg, es, name)
    with psycopg.connect(pg, autocommit=True) as db:
        db.execute(f"create table {name} (id text primary key, version bigint not null, doc jsonb not null)")
        indexing.create_and_load(es, name, shards, MAPPING, generate_bodies(db))
        db.execute(f"vacuum analyze {name}")
    return injected_drift


def drop(pg: str, es: str, name: str) -> None:
    requests.delete(f"{es}/{name}-1")
    with psycopg.connect(pg, autocommit=True) as db:
        db.execute(f"drop table if exists {name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="receives job.toml and injected.json")
    parser.add_argument("--pg", required=True, help="PostgreSQL URL")
    parser.add_argument("--es", required=True, help="OpenSearch URL")
    parser.add_argument("--name", default="catalog", help="table and alias; both are replaced")
    parser.add_argument("--docs", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--words", type=int, default=50, help="words per description; 50 gives about 800 bytes a document")
    args = parser.parse_args()
    drift = load(args.pg, args.es, args.name, args.docs, args.seed, args.shards, args.words)
    args.directory.mkdir(parents=True, exist_ok=True)
    (args.directory / "job.toml").write_text(JOB.format(name=args.name, pg=args.pg, es=args.es))
    (args.directory / "injected.json").write_bytes(orjson.dumps(drift))
