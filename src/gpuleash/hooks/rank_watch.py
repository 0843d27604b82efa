"""`ReapAt=rank`: for as long as a step runs, start a sweep whenever a fork of its tasks is orphaned."""

from __future__ import annotations

import contextlib
import os
import select
import time
from collections.abc import Callable

from gpuleash.model import TASK_BITS, Hook
from gpuleash.node import proc

POLL_SECONDS = 0.1
MOST_CPU_SHARE = 0.003  # Beside thousands of orphans, it looks less often.
AGAIN_SECONDS = 30.0  # A worker that was still busy may have become a dead end.


def watch(hook: Hook, sweep: Callable[[Hook], object]) -> None:
    adopter = proc.adopter()
    closed = select.poll()
    closed.register(1, 0)  # slurmstepd has the other end of stdout.
    listed, known = b"", set[int]()
    workers, swept, pause = set[int](), 0.0, POLL_SECONDS
    while not closed.poll(pause * 1000):
        began, new = time.process_time(), set[int]()
        if (text := _children(adopter)) != listed:
            listed, orphans = text, set(map(int, text.split()))
            new = {pid for pid in orphans - known if _is_worker(pid, hook)}
            known, workers = orphans, (workers & orphans) | new
        pause = min(max(POLL_SECONDS, (time.process_time() - began) / MOST_CPU_SHARE), 1.0)
        if new or (workers and proc.now() > swept + AGAIN_SECONDS):
            swept = proc.now()
            sweep(hook.but(time=swept))
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    continue


def _children(pid: int) -> bytes:
    threads = os.listdir(f"/proc/{pid}/task")
    return b"".join(proc.read(f"/proc/{pid}/task/{thread}/children", whole=True) or b"" for thread in threads)


def _is_worker(pid: int, hook: Hook) -> bool:
    if hook.unmarked:
        is_its_own = b"/step_extern" in (proc.read(f"/proc/{pid}/cgroup") or b"")
    else:
        is_its_own = (proc.mark_of(pid) or 0) >> TASK_BITS == hook.step
    if not is_its_own:
        return False
    found = proc.stat(pid)
    return found is not None and bool(found.flags & proc.PF_FORKNOEXEC) and not found.dead
