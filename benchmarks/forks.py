"""What closing the GPU in forks costs a fork, and the start of a Python.

Nothing here waits, so the figures are CPU time, which other work blurs less than it does the clock. A fork's is the
parent's and the child's together.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from benchmarks.speed import Row, in_turn
from lab.files import program_text
from lab.node import Node
from lab.product import Product

PYTHON = "/usr/bin/python3"
# Each prints a median, in seconds. The rank has 100 fds, and 20 of them are the GPU's.
FORKS = program_text(__file__, "time_forks.py")
STARTS = """
import os, statistics, sys
command = [sys.executable, "-B", "-c", "pass"]
print(statistics.median(sum(os.wait4(os.posix_spawn(command[0], command, os.environ), 0)[2][:2]) for _ in range(5)))
"""


def _measure(product: Product) -> Iterator[Row]:
    with Node(product) as node:
        directory = node.ok("gpuleash run --close-gpu-in-forks -- printenv PYTHONPATH")
        # Another version of Python finds no bytecode, and cannot write any into a read-only install.
        node.ok(f"mkdir source; cp {directory}/*.py source")

        def seconds(code: str, path: str) -> Callable[[], float]:
            return lambda: float(node.ok(f'{PYTHON} -B -c "$CODE"', CODE=code, PYTHONPATH=path))

        ours, plain = in_turn(7, seconds(FORKS, directory), seconds(FORKS, ""))
        yield _added("CPU time that closing the GPU adds to a fork with 100 fds", ours, plain, 1)
        cached, uncached, plain = in_turn(31, *(seconds(STARTS, path) for path in (directory, "source", "")))
        yield _added("CPU time that `run --close-gpu-in-forks` adds to a Python's start", cached, plain, 2)
        yield _added("The same where Python has to compile the file each time", uncached, plain, math.inf)


def _added(name: str, ours: float, baseline: float, limit_ms: float) -> Row:
    return Row(name, (ours - baseline) * 1000, 1, limit_ms, "ms")


def report(product: Product) -> bool:
    rows = list(_measure(product))
    print("\n| Measure | Figure | Limit | Times |\n|---|---|---|---|", *rows, sep="\n", flush=True)
    return all(row.figure <= row.limit for row in rows)
