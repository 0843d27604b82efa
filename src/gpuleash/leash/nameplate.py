"""What a keeper calls itself, and how the next `gpuleash run` finds one that has outlived its holder."""

from __future__ import annotations

import contextlib
import os
import time

from gpuleash.end.loop import POLL_SECONDS
from gpuleash.leash import kernel
from gpuleash.leash.words import say
from gpuleash.node import proc

NAME = "tree-keeper"  # Without "gpuleash", so that `pkill -9 gpuleash` leaves it to clean up.
NOTICE_SECONDS = 2.0


def put_up(holder: int) -> None:
    """Call it before leaving the holder's session."""
    kernel.rename(NAME.encode(), f"{NAME} {holder} {os.getsid(0)}".encode())


def await_predecessors(seconds: float) -> None:
    """A shell goes on to its next try as soon as `run` is SIGKILLed, while that run's keeper is still at work."""
    began, notice = proc.now(), NOTICE_SECONDS
    for key in filter(None, map(_bereft_keeper, set(proc.pids()) - _ancestors())):
        while proc.is_alive(*key) and proc.now() < began + seconds:
            if proc.now() > began + notice:
                notice = seconds
                say(f"waiting for pid {key[0]} to end what an earlier run, which was killed, left behind.")
            time.sleep(POLL_SECONDS)


def _bereft_keeper(pid: int) -> tuple[int, int] | None:
    """Its pid and start time, if it is a keeper of this user and session whose holder is gone."""
    with contextlib.suppress(OSError, ValueError):
        if proc.read(f"/proc/{pid}/comm") != f"{NAME}\n".encode():
            return None
        stat, process = proc.stat(pid), proc.process(pid)
        if stat and process and process.uid == os.getuid():
            holder, session = map(int, (proc.read(f"/proc/{pid}/cmdline") or b"").strip(b"\0").split()[1:])
            if session == os.getsid(0) and holder != process.ppid:
                return pid, stat.start
    return None


def _ancestors() -> set[int]:
    """A keeper among them is waiting for this process."""
    found, pid = set(), os.getppid()
    with contextlib.suppress(OSError):
        while pid not in found and (process := proc.process(pid)):
            found.add(pid)
            pid = process.ppid
    return found
