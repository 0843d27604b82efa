"""The forks of one program, at the moment that they are born. A whole scan takes longer than some of them live.

A fork is known by two things that it inherits: its step's mark, and its stack's address, which each exec picks anew.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from gpuleash.model import Process
from gpuleash.node import proc


def newborn(like: Process, seconds: float) -> Iterator[Process]:
    """Yields, for so long, the newest process whenever that is a fork of the same program. One may come many times."""
    until = proc.now() + seconds
    while proc.now() < until:
        pid = proc.last_pid()
        with contextlib.suppress(OSError):
            if (start := _start_if_a_fork(pid, like)) is not None:
                yield like.but(pid=pid, start=start)


def _start_if_a_fork(pid: int, like: Process) -> int | None:
    if proc.mark_of(pid) != like.mark or os.stat(f"/proc/{pid}").st_uid != like.uid:
        return None
    found = proc.stat(pid)
    return found.start if found and found.stack == like.stack and found.flags & proc.PF_FORKNOEXEC else None
