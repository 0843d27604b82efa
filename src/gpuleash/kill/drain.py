"""Drain a node whose GPU cannot be freed, and resume it once it is. Nobody else's drain is ever touched."""

from __future__ import annotations

import re
from collections.abc import Sequence

from gpuleash.model import DESCENT, KILL, MARK, Snapshot, Verdict
from gpuleash.node.gpus import label
from gpuleash.node.slurm import Controller, ControllerError
from gpuleash.report.log import Log

PREFIX = "gpuleash:"
OUT_OF_SERVICE = {"DRAIN", "DRAINED", "DRAINING", "DOWN", "FAIL", "FAILING"}


def grounds(survivors: Sequence[Verdict]) -> list[Verdict]:
    """A user can forge an environment, so only descent and the mark can drain a node."""
    holders = (v for v in survivors if v.process.devices or (v.stake and (v.process.exiting or v.process.unseen)))
    return [verdict for verdict in holders if verdict.evidence in (DESCENT, MARK) and verdict.settings.drain]


def drain(survivors: Sequence[Verdict], node: str, controller: Controller, journal: Log) -> None:
    first = survivors[0]
    # The reason has no word of a user's.
    reason = f"{PREFIX} pid {first.process.pid} of job {first.job} outlived SIGKILL on {label(first.stake)}"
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


def resume(snapshot: Snapshot, controller: Controller, journal: Log) -> None:
    node, suspects = snapshot.moment.node, snapshot.suspects
    killed = [(process, claim) for process in suspects.values() if (claim := snapshot.claim(process, KILL))]
    if not snapshot.settled or any(process.devices or claim.devices for process, claim in killed):
        return
    try:
        state = controller.node(node)
        if "DRAIN" not in state.flags or not state.reason.startswith(PREFIX):
            return
        # With /run lost, nothing but the reason shows who the survivor is.
        named = suspects.get(int(found[1])) if (found := re.search(r"pid (\d+)", state.reason)) else None
        if not (named and (named.devices or named.unseen)):
            controller.undrain(node)
            journal.record("resume", f"resumed {node}: nothing outlives SIGKILL any more", reason=state.reason)
    except ControllerError as error:
        journal.notice(f"cannot tell whether {node} has a drain to lift: {error}")
