"""Drain a node whose GPU cannot be freed, and resume it once it is. Nobody else's drain is ever touched."""

from __future__ import annotations

import re
from collections.abc import Sequence

from gpuleash.model import Snapshot
from gpuleash.node import slurmconf
from gpuleash.node.gpus import gpu_numbers, label
from gpuleash.node.slurm import Controller, ControllerError
from gpuleash.output.log import Journal
from gpuleash.rule.decide import Verdict

PREFIX = "gpuleash:"
OUT_OF_SERVICE = {"DRAIN", "DRAINED", "DRAINING", "DOWN", "FAIL", "FAILING"}


def drain(survivors: Sequence[Verdict], node: str, controller: Controller, journal: Journal) -> None:
    first = survivors[0]
    # The reason has no word of a user's.
    reason = f"{PREFIX} pid {first.process.pid} of job {first.job} outlived SIGKILL on {label(first.process.devices)}"
    if len(survivors) > 1:
        reason += f", as did {len(survivors) - 1} more"
    try:
        state = controller.node(node)
        if not state.flags & OUT_OF_SERVICE:
            controller.drain(node, reason)
            journal.record("drain", f"drained {node}: {reason[len(PREFIX) + 1 :]}", reason=reason, job=first.job)
        elif not state.reason.startswith(PREFIX):
            journal.notice(f"{node} is already out of service, and keeps its reason: {state.reason}")
    except ControllerError as error:
        journal.notice(f"cannot drain {node}, and the next `gpuleash health` will try again: {error}")


def resume(snapshot: Snapshot, controller: Controller, journal: Journal) -> None:
    """For a sweep that has left no GPU holder to end."""
    node = snapshot.moment.node
    try:
        state = controller.node(node)
        if "DRAIN" not in state.flags or not state.reason.startswith(PREFIX):
            return
        # With its record lost or the controller silent about its job, a survivor is no longer condemned.
        named = snapshot.suspects.get(int(found[1])) if (found := re.search(r"pid (\d+)", state.reason)) else None
        killed = [process for process in snapshot.suspects.values() if process.key in snapshot.signalled]
        if any(process.devices for process in killed) or (named and (named.devices or named.unseen)):
            return
        controller.undrain(node)
        journal.record("resume", f"resumed {node}: nothing outlives SIGKILL any more", reason=state.reason)
    except ControllerError as error:
        journal.notice(f"cannot tell whether {node} has a drain to lift: {error}")


def blocks_job(survivors: Sequence[Verdict], job_gpus: str, node: str, slurm_conf: str | None) -> bool:
    """Whether a survivor may be on a GPU of the job. `job_gpus` has Slurm's indexes, which need not be minors."""
    indexes = [int(index) for index in re.findall(r"\d+", job_gpus)]
    minors = slurmconf.gpu_minors(slurm_conf, node)
    pinned = [gpu_numbers(survivor.process.devices) for survivor in survivors]
    if not indexes or not pinned:
        return False
    if minors is None or max(indexes) >= len(minors) or [] in pinned:
        return True
    return any(minors[index] in numbers for index in indexes for numbers in pinned)
