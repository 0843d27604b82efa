"""What LBNL's Node Health Check last made of the node.

When NHC fails a node that is drained already, it sets the same reason again, and Slurm ignores that.
Only its log shows the failure.
"""

from __future__ import annotations

import contextlib
import os

from gpuleash.node import deadline

LOG = "/var/log/nhc.log"  # Its default.
TAIL_BYTES = 1 << 16
SECONDS = 2.0
FAILED = (b"Health check failed", b"node-mark-offline")
PASSED = (b"Health Check completed successfully", b"node-mark-online")


def has_failed_since(time: float) -> bool:
    """Returns whether NHC's latest run failed, and came after that Unix time. False where its log does not say."""
    tails: list[bytes] = []

    def read() -> None:
        with contextlib.suppress(OSError), open(LOG, "rb") as file:
            info = os.fstat(file.fileno())
            file.seek(max(0, info.st_size - TAIL_BYTES))
            tails.append(file.read(TAIL_BYTES) if info.st_mtime >= time else b"")

    deadline.finishes(read, SECONDS)
    return any(max(map(tail.rfind, FAILED)) > max(map(tail.rfind, PASSED)) for tail in tails)
