"""A leftover that forks and exits in a loop has a new pid by the time a signal comes, so SIGKILL follows it."""

from __future__ import annotations

from collections.abc import Sequence

from gpuleash.model import KILL, Process, Signal, Snapshot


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
