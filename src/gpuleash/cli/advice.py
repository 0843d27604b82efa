"""The exact `gpuleash reap` line that would end a holder."""

from __future__ import annotations

import os
from collections.abc import Sequence

from gpuleash.kill import on_request
from gpuleash.model import END, EXEMPT, NEVER, Decision, Request, Snapshot, gpu_numbers


def reap_commands(decisions: Sequence[Decision], snapshot: Snapshot) -> dict[int, str]:
    """By pid. There is none for a running task, for what is exempt, or for a system daemon."""
    holders = [each for each in decisions if each.process.devices and _is_advisable(each, snapshot)]
    commands = {each.process.pid: _line(each) for each in holders if _plain_reap_ends(each)}
    orphans = [each for each in holders if each.process.pid not in commands]
    trees = on_request.trees_of(orphans, set(_pids(orphans)), snapshot)
    crashed: dict[tuple[int, int | None, int], list[Decision]] = {}  # By user, job and GPU.
    for top, *below in trees:
        pinned = gpu_numbers(top.pins)
        if _has_crashed(top) and pinned:
            crashed.setdefault((top.process.uid, on_request.job_of(top), pinned[0]), []).extend([top, *below])
        else:
            commands.update(dict.fromkeys(_pids([top, *below]), _line(top, "--orphans", f"--pid {top.process.pid}")))
    for (_, job, gpu), workers in crashed.items():
        commands.update(dict.fromkeys(_pids(workers), _for_workers(workers, job, gpu, decisions, snapshot)))
    return commands


def _is_advisable(holder: Decision, snapshot: Snapshot) -> bool:
    if holder.evidence == EXEMPT or holder.settings.mode == "off" or os.getuid() not in (0, holder.process.uid):
        return False
    is_a_daemon = not (holder.job or snapshot.is_a_person(holder.process.uid) or _has_crashed(holder))
    return holder.action == END or (not is_a_daemon and on_request.can_be_named(holder.process, snapshot))


def _plain_reap_ends(holder: Decision) -> bool:
    """Without root, it ends only what a job has left that the controller says is over."""
    return holder.action == END and (os.getuid() == 0 or holder.reason == "job-over")


def _has_crashed(holder: Decision) -> bool:
    return holder.is_dead_ranks_worker or holder.dead_end_at < NEVER


def _for_workers(
    workers: list[Decision], job: int | None, gpu: int, decisions: Sequence[Decision], snapshot: Snapshot
) -> str:
    """By GPU, if that ends these and nothing else. Otherwise by pid."""
    chosen = on_request.choose(Request(uid=os.getuid(), job=job, gpu=gpu), list(decisions), snapshot)
    if {each.process.pid for tree in chosen for each in tree} == set(_pids(workers)):
        return _line(workers[0], "--orphans", *([f"--job {job}"] if job else []), f"--gpu {gpu}")
    return _line(workers[0], "--orphans", *(f"--pid {pid}" for pid in _pids(workers)))


def _pids(decisions: list[Decision]) -> list[int]:
    return sorted(each.process.pid for each in decisions)


def _line(holder: Decision, *options: str) -> str:
    return " ".join(["gpuleash reap", *options, *([] if holder.settings.mode == "enforce" else ["--force"])])
