"""What the users' commands cost, on a quiet machine and on a busy one, against `fuser` on the same devices."""

from __future__ import annotations

import math
from collections.abc import Iterator

from benchmarks.speed import CROWD, Row, stopwatch
from lab.node import Node
from lab.product import Product

FUSER = "fuser /dev/nvidia0"
PYTHON = "python -c pass"
COMMANDS = {
    "`status`": "gpuleash status",
    "`status --json`": "gpuleash status --json",
    "`reap`": "gpuleash reap",
    "`reap --orphans --gpu 0`": "gpuleash reap --orphans --gpu 0",
    "`leash.reap()`": 'python -c "from gpuleash import leash; leash.reap()"',
    "`run -- true`": "gpuleash run -- true",
    "`run --reap-at parent -- true`": "gpuleash run --reap-at parent -- true",
}
MOST_BESIDE_FUSER = 2.0


def rows(product: Product) -> Iterator[Row]:
    with Node(product) as node:
        node.ok("python -m gpuleash --help")
        node.start("hold trainer --attached --gpu 1 --workers 8; true")
        node.pid("trainer")
        yield from _against(node, PYTHON, "on a quiet machine, against starting Python", math.inf)
        node.start('python3 -c "$CROWD" 3000', CROWD=f"{CROWD}open('crowd', 'w'); os.wait()")
        node.wait_file("crowd")
        yield from _against(node, FUSER, "beside 3,000 of the user's processes, against `fuser`", MOST_BESIDE_FUSER)


def _against(node: Node, baseline: str, where: str, limit: float) -> Iterator[Row]:
    (theirs, _), *ours = stopwatch(node, 3, baseline, *COMMANDS.values(), user="ana")
    for name, (seconds, _) in zip(COMMANDS, ours):
        yield Row(f"{name} {where}", seconds, theirs, limit)


def report(product: Product) -> bool:
    print("\n| Command | Figure | Limit | Times |\n|---|---|---|---|", flush=True)
    passed = True
    for row in rows(product):
        print(row, flush=True)
        passed &= row.figure <= row.limit
    return passed
