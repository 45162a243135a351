"""Runs a command, then prints one more line: its exit code, wall seconds and peak MiB.

A child's peak memory starts at its parent's, so the parent has to be as small as this.
"""

import os
import sys
import time

start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(f"\n{os.waitstatus_to_exitcode(status)} {time.perf_counter() - start} {peak_bytes >> 20}")
