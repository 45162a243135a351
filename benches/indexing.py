"""Writes to the search index directly, as a live indexer would. The alias NAME stands for the index NAME-1."""

import os
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import orjson
import requests

IN_FLIGHT = os.cpu_count() or 2
# Dropped again once an index is loaded.
LOAD_SETTINGS = {"refresh_interval": "-1", "translog.durability": "async", "translog.flush_threshold_size": "2gb"}


def format_action(key: str, version: int) -> bytes:
    return orjson.dumps({"index": {"_id": key, "version": version, "version_type": "external"}})


def send_bulk(es: str, name: str, bodies: Iterable[bytes]) -> None:
    """Makes each next body while the server works on the last ones."""

    def send(body: bytes) -> None:
        url = f"{es}/{name}-1/_bulk?filter_path=errors,error,items.*.error"
        reply = requests.post(url, data=body, headers={"content-type": "application/x-ndjson"})
        if reply.json() != {"errors": False}:
            raise SystemExit(f"bulk load failed: {reply.text[:300]}")

    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        sent: deque[Future[None]] = deque()
        for body in bodies:
            sent.append(pool.submit(send, body))
            if len(sent) > IN_FLIGHT:
                sent.popleft().result()
        for request in sent:
            request.result()


def create_and_load(es: str, name: str, shards: int, mapping: dict, bodies: Iterable[bytes]) -> None:
    """Replaces the index."""
    index = f"{es}/{name}-1"
    requests.delete(index)
    settings: dict = {"number_of_shards": shards, "number_of_replicas": 0, **LOAD_SETTINGS}
    requests.put(index, json={"settings": settings, "mappings": mapping, "aliases": {name: {}}}).raise_for_status()
    send_bulk(es, name, bodies)
    wait_until_idle(es, name)
    requests.put(f"{index}/_settings", json=dict.fromkeys(LOAD_SETTINGS)).raise_for_status()


def wait_until_idle(es: str, name: str) -> None:
    """Returns once every write can be searched, and no merge is left to disturb a timing."""
    requests.post(f"{es}/{name}/_refresh").raise_for_status()
    requests.post(f"{es}/{name}/_flush").raise_for_status()
    while requests.get(f"{es}/{name}/_stats/merge").json()["_all"]["total"]["merges"]["current"]:
        time.sleep(0.5)
    requests.post(f"{es}/{name}/_refresh").raise_for_status()
