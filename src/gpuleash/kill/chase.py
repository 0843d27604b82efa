"""A leftover that forks and exits in a loop has a new pid by the time a signal comes. Its SIGKILL follows it there.

A fork is known by two things that it inherits: its step's mark, and its stack's address, which each exec picks anew.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence

from gpuleash.model import KILL, Process, Signal, Snapshot
from gpuleash.node import proc

CHASE_SECONDS = 0.02  # After a scan. Such a loop goes round many times in it.


def one_to_follow(due: Sequence[Signal], sent: Sequence[Signal], snapshot: Snapshot) -> Signal | None:
    """Returns a SIGKILL that missed a fork, and that any new fork of the same program is due as well.

    That is so if the step is over, and no process that is to live on could make such a fork.
    """
    sigkills = {each.leftover.process.key: each for each in due if each.kind == KILL}
    others = [each for each in snapshot.processes.values() if not (each.key in sigkills or each.exiting)]
    for key in sigkills.keys() - {each.leftover.process.key for each in sent}:
        process = sigkills[key].leftover.process
        if _is_an_ended_steps_fork(process, snapshot) and not _may_share_its_program(process, others):
            return sigkills[key]
    return None


def _is_an_ended_steps_fork(process: Process, snapshot: Snapshot) -> bool:
    return process.forked and snapshot.marked_step(process) is not None and process.step_id not in snapshot.live


def _may_share_its_program(process: Process, others: Sequence[Process]) -> bool:
    """Returns True as well where /proc does not say."""
    return not process.stack or any(each.mark == process.mark and each.stack in (process.stack, 0) for each in others)


def new_forks(missed: Signal) -> Iterator[Signal]:
    """Yields the same signal for each new fork of its program, the moment that it is born."""
    process, until = missed.leftover.process, proc.now() + CHASE_SECONDS
    while proc.now() < until:
        pid = proc.last_pid()
        with contextlib.suppress(OSError):
            if (start := _start_if_a_fork_of(process, pid)) is not None:
                yield missed.but(leftover=missed.leftover.but(process=process.but(pid=pid, start=start)))


def _start_if_a_fork_of(process: Process, pid: int) -> int | None:
    if proc.mark_of(pid) != process.mark or os.stat(f"/proc/{pid}").st_uid != process.uid:
        return None
    found = proc.stat(pid)
    return found.start if found and found.stack == process.stack and found.flags & proc.PF_FORKNOEXEC else None
