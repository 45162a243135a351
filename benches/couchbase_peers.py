"""What a team would write on Couchbase's Python SDK, for a job from couchbase_comparison.py. Prints the drifted ids.

batched   keyset pages over the covering index and get_multi, while a thread for each shard scans the index
parallel  the same in one process for each shard and each of several key ranges

Both use orjson and XXH3, and scan each shard in its own order, with the CAS as a doc value. They do
no recheck, retry nothing and write no report, which favours them.
"""

import argparse
import gc
import tomllib
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path

import orjson
from couchbase.auth import PasswordAuthenticator
from couchbase.cluster import Cluster
from couchbase.n1ql import QueryScanConsistency
from couchbase.options import ClusterOptions, GetMultiOptions, QueryOptions
from couchbase.serializer import Serializer
from couchbase.transcoder import RawJSONTranscoder
from peers import CORES, hash_document, list_shards, read_pages

PAGE = 10_000
BATCH = 1_000
KEY_RANGE = "FROM `default` AS d WHERE META(d).id > $low AND META(d).id <= $high"
EVERY_KEY = ["", "\U0010ffff"]


class Orjson(Serializer):
    def serialize(self, value: object) -> bytes:
        return orjson.dumps(value)

    def deserialize(self, value: bytes) -> object:
        return orjson.loads(value)


def connect(source: dict) -> Cluster:
    return Cluster(source["url"], ClusterOptions(PasswordAuthenticator(source["username"], source["password"])))


def query(cluster: Cluster, statement: str, low: str, high: str) -> list:
    consistency = QueryScanConsistency.REQUEST_PLUS
    options = QueryOptions(named_parameters={"low": low, "high": high}, scan_consistency=consistency, serializer=Orjson())
    return list(cluster.query(statement, options).rows())


def list_keys(cluster: Cluster, columns: str, low: str, high: str) -> Iterator[list]:
    while rows := query(cluster, f"SELECT RAW [{columns}] {KEY_RANGE} ORDER BY META(d).id LIMIT {PAGE}", low, high):
        yield rows
        low = rows[-1][0]


def read_keys(source: dict, low: str, high: str, full: bool) -> dict[str, int]:
    gc.disable()
    cluster = connect(source)
    if not full:
        return {key: cas for rows in list_keys(cluster, "META(d).id, META(d).cas", low, high) for key, cas in rows}
    collection, raw = cluster.bucket(source["bucket"]).default_collection(), RawJSONTranscoder()
    digests = {}
    for rows in list_keys(cluster, "META(d).id", low, high):
        for start in range(0, len(rows), BATCH):
            found = collection.get_multi([key for (key,) in rows[start : start + BATCH]], GetMultiOptions(transcoder=raw))
            digests.update({key: hash_document(orjson.loads(result.value)) for key, result in found.results.items()})
    return digests


def read_shard(es: str, index: str, shard: int, full: bool) -> dict[str, int]:
    gc.disable()
    replies = read_pages(es, index, shard, full, "meta.cas", PAGE // 2 if full else PAGE)
    hits = (hit for page in replies for hit in orjson.loads(page)["hits"]["hits"])
    return {hit["_id"]: hash_document(hit["_source"]["doc"]) if full else hit["fields"]["meta.cas"][0] for hit in hits}


def compute_key_bounds(source: dict, parts: int) -> list[str]:
    cluster = connect(source)
    (count,) = query(cluster, f"SELECT RAW COUNT(*) {KEY_RANGE}", *EVERY_KEY)
    cuts = (f"SELECT RAW META(d).id {KEY_RANGE} ORDER BY META(d).id LIMIT 1 OFFSET {count * n // parts}" for n in range(1, parts))
    return sorted(EVERY_KEY + [query(cluster, cut, *EVERY_KEY)[0] for cut in cuts])


def compare(job: dict, full: bool, pool: Executor, bounds: list[str]) -> list[str]:
    source: dict[str, int] = {}
    index: dict[str, int] = {}
    es = job["index"]["url"]
    with pool:
        parts = [(source, pool.submit(read_keys, job["source"], low, high, full)) for low, high in pairwise(bounds)]
        parts += [(index, pool.submit(read_shard, es, *shard, full)) for shard in list_shards(es, job["name"])]
        for side, part in parts:
            side.update(part.result())
    return [key for key, digest in index.items() if source.pop(key, None) != digest] + list(source)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", choices=["batched", "parallel"])
    parser.add_argument("job", type=Path)
    parser.add_argument("--depth", choices=["stamps", "full"], default="full")
    args = parser.parse_args()
    gc.disable()
    job, full = tomllib.loads(args.job.read_text()), args.depth == "full"
    if args.peer == "batched":
        drifted = compare(job, full, ThreadPoolExecutor(), EVERY_KEY)
    else:
        # The SDK's threads do not survive a fork.
        drifted = compare(job, full, ProcessPoolExecutor(2 * CORES, get_context("spawn")), compute_key_bounds(job["source"], CORES))
    print("\n".join(drifted))
