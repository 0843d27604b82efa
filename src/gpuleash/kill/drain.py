"""Drain a node whose GPU cannot be freed, and resume it once it is. Nobody else's drain is ever touched."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from gpuleash.model import DESCENT, KILL, MARK, Decision, Snapshot
from gpuleash.node import nhc
from gpuleash.node.gpus import label
from gpuleash.node.slurm import Controller, ControllerError

PREFIX = "gpuleash:"
OUT_OF_SERVICE = {"DRAIN", "DRAINED", "DRAINING", "DOWN", "FAIL", "FAILING"}

Record = Callable[..., None]  # It takes an event's name, its message and its fields.


def is_grounds(survivor: Decision) -> bool:
    """Returns whether it drains the node. A user can forge an environment, so only descent and the mark can."""
    process = survivor.process
    holds_a_gpu = process.devices or (survivor.devices and (process.exiting or process.unseen))
    return bool(holds_a_gpu) and survivor.evidence in (DESCENT, MARK) and survivor.settings.drain


def drain(survivors: Sequence[Decision], node: str, snapshot: Snapshot, controller: Controller, record: Record) -> None:
    first = survivors[0]
    gpus = label(first.pins or first.devices, snapshot.smi_numbers)
    # The reason has no word of a user's.
    reason = f"pid {first.process.pid} of job {first.job} outlived SIGKILL on {gpus}"
    if len(survivors) > 1:
        reason += f", as did {len(survivors) - 1} more"
    try:
        state = controller.node(node)
        if not state.flags & OUT_OF_SERVICE:
            controller.drain(node, f"{PREFIX} {reason}")
            record("drain", f"drained {node}: {reason}", reason=f"{PREFIX} {reason}", job=first.job)
        elif not state.reason.startswith(PREFIX):
            record("notice", f"{node} is already out of service, and keeps its reason: {state.reason}")
    except ControllerError as error:
        record("notice", f"cannot drain {node}, and the next `gpuleash health` will try again: {error}")


def resume(snapshot: Snapshot, controller: Controller, record: Record) -> None:
    node = snapshot.occasion.node
    if not snapshot.settled or _has_a_survivor(snapshot):
        return
    try:
        state = controller.node(node)
        if "DRAIN" not in state.flags or not state.reason.startswith(PREFIX) or _still_holds(state.reason, snapshot):
            return
        if nhc.has_failed_since(state.reason_time or 0):
            return record("notice", f"{node} stays drained until NHC passes it: see {nhc.LOG}")
        controller.undrain(node)
        record("resume", f"resumed {node}: nothing outlives SIGKILL any more", reason=state.reason)
    except ControllerError as error:
        record("notice", f"cannot tell whether {node} has a drain to lift: {error}")


def _has_a_survivor(snapshot: Snapshot) -> bool:
    for process in snapshot.processes.values():
        sigkill = snapshot.note(process, KILL)
        if sigkill and (process.devices or sigkill.devices):
            return True
    return False


def _still_holds(reason: str, snapshot: Snapshot) -> bool:
    """Returns whether the process that the drain's reason names still holds a GPU.

    With /run lost, nothing but the drain's reason shows who the survivor is.
    """
    found = re.search(r"pid (\d+)", reason)
    named = snapshot.processes.get(int(found[1])) if found else None
    return named is not None and bool(named.devices or named.unseen)
