"""Running jobs that are on a GPU which they were not given. That is reported, and is never a reason to kill."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from gpuleash.model import Decision, Key, Running, Snapshot, gpu_numbers
from gpuleash.scan import gpus


def find(decisions: Iterable[Decision], running: Mapping[int, Running], snapshot: Snapshot) -> dict[Key, set[int]]:
    """Returns, by process, those GPUs. Where anything is unknown, nobody is accused."""
    given = {job: gpus.given_to_job(job, snapshot) for job in running}
    found = {}
    for decision in decisions:
        allowed = given.get(decision.job or 0)
        if allowed is not None and (taken := surely_on(decision, bool(allowed), snapshot) - allowed):
            found[decision.process.key] = taken
    return found


def surely_on(decision: Decision, was_given_some: bool, snapshot: Snapshot) -> set[int]:
    """The GPUs that the process pins, if that is sure enough to name it for."""
    pinned = set(gpu_numbers(decision.pins))
    if snapshot.memory is not None:  # Memory that no live pid explains may be anyone's.
        return pinned if gpus.is_listed(decision.process, snapshot) or not was_given_some else set()
    opens_them_all = was_given_some and pinned.issuperset(snapshot.site.minors or ())
    return set() if opens_them_all else pinned
