"""The CPU time that PostgreSQL and the index server have used. PostgreSQL must be a process of this Linux machine."""

import os
import time
from pathlib import Path

import psycopg
import requests

# The index server keeps its figure for a second, and PostgreSQL's ended backends must be reaped.
SETTLE_SECONDS = 1.1


def read_stat(pid: int | str) -> list[str]:
    """The fields of /proc/PID/stat from the third on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def get_postgres_cpu_seconds(backend: int) -> float:
    """That of the postmaster and of its children, live or ended."""
    name = Path(f"/proc/{backend}/comm")
    if not name.exists() or name.read_text() != "postgres\n":
        raise SystemExit("measuring PostgreSQL's CPU time needs it on this machine, on Linux, outside a container")
    postmaster, ticks = read_stat(backend)[1], 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            fields = read_stat(pid)
        except OSError:
            continue
        if postmaster in (pid, fields[1]):
            ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def get_cpu_seconds(db: psycopg.Connection, es: str) -> float:
    time.sleep(SETTLE_SECONDS)
    nodes = requests.get(f"{es}/_nodes/stats/process").json()["nodes"].values()
    return get_postgres_cpu_seconds(db.info.backend_pid) + sum(node["process"]["cpu"]["total_in_millis"] for node in nodes) / 1_000
