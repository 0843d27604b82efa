"""The memory that `gpuleash report` takes for a large log."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
import time
from datetime import datetime, timezone
from pathlib import Path

from benchmarks.speed import Row
from lab.product import Product

LOG_BYTES = 100_000_000
MOST_MIB = 100
FIRST_TIME = 1772366400


def leak(number: int) -> dict[str, object]:
    """The worst case: each leak has a job and a script of its own, and so a row of its own in two tables."""
    end, gpu, user = FIRST_TIME + 10 * number, number % 8, number % 300
    return {
        "version": 1, "time": datetime.fromtimestamp(end, timezone.utc).isoformat(), "event": "leak",
        "node": f"node{number % 501}", "mode": "audit", "leak": f"{number * 2654435761 % (1 << 48):012x}",
        "reason": "job-over", "job": number + 1, "uid": 6000 + user, "user": f"user{user}", "name": "python",
        "program": "/usr/bin/python3", "script": f"/scratch/{number}/train.py", "worked": number % 10 == 0,
        "pinned_from": end - 600, "pinned_until": end, "pinned_seconds": 600, "outcome": "would-end", "processes": 9,
        "devices": [f"nvidia{gpu}"], "gpus": [gpu], "held_mib": {gpu: 4096}, "reclaimed_mib": {},
    }  # fmt: skip


def write_log(path: Path) -> int:
    """Returns the number of leaks in it."""
    leaks = size = 0
    with path.open("w") as log:
        while size < LOG_BYTES:
            size += log.write(json.dumps(leak(leaks), separators=(",", ":")) + "\n")
            leaks += 1
    return leaks


def measure(command: list[str | Path], expected: str) -> tuple[float, float]:
    """Returns the command's peak memory in MiB, and its seconds."""
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        found = sum(expected in line for line in process.stdout)
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0 and found, f"{command} did not print {expected}"
    return usage.ru_maxrss / 1024, time.perf_counter() - began


def report(product: Product) -> bool:
    print("\n| Measure | Figure | Limit | Times |\n|---|---|---|---|", flush=True)
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "gpuleash.jsonl")
        leaks = write_log(log)
        for options, expected in (([], f"{leaks} leaks in the log"), (["--json"], f'"leaks": {leaks},')):
            mib, seconds = measure([product.command, "report", *options, log], expected)
            name = f"Peak memory of `{' '.join(['report', *options])}` for 100 MB, {leaks:,} leaks, in {seconds:.0f} s"
            print(Row(name, mib, 1, MOST_MIB, "MiB"), flush=True)
            passed &= mib <= MOST_MIB
    return passed
