"""One sweep owns a leak: it alone signals, logs and counts it. The others wait for it, or pass by."""

from __future__ import annotations

from collections.abc import Sequence

from gpuleash.hooks.table import ITS_STEP, Moment
from gpuleash.model import END, SEEN, SHARED, SPARE, UNSHARED, Snapshot, Verdict
from gpuleash.node.claims import LOGGED, Claims

IN_USE = ("has-client", "on-jobs-gpu", "runs-for-job", "shared-terminal")


def concerns(verdict: Verdict, moment: Moment) -> bool:
    if verdict.settings.mode == "off":
        return False
    if moment.kind.seeks == ITS_STEP and moment.kind.ends:
        return verdict.step is not None and verdict.step.id == moment.step
    return moment.only_job in (None, verdict.job)


def acts_on(verdict: Verdict, moment: Moment) -> bool:
    return verdict.action == END and verdict.settings.mode == "enforce" and moment.kind.ends and not moment.dry_run


def take(verdicts: Sequence[Verdict], snapshot: Snapshot, claims: Claims, in_background: bool) -> list[Verdict]:
    """Record what this look has found, and return the condemned that this sweep owns.

    One that has gone into the background takes on no other job's, so that it ends.
    """
    if not snapshot.moment.kind.ends:
        return []
    condemned = [verdict for verdict in verdicts if verdict.action == END]
    for owner in {v.owner for v in condemned if not in_background or v.job == snapshot.moment.job}:
        claims.own(owner)
    for verdict in verdicts:
        key, in_use = verdict.process.key, verdict.action == SPARE and verdict.reason in IN_USE
        if verdict.action == END or in_use:
            claims.take(key, SEEN, verdict.job, verdict.stake)
        if in_use:
            claims.take(key, SHARED)
            claims.drop(key, UNSHARED)
        elif verdict.action == END and claims.get(key, SHARED):
            claims.take(key, UNSHARED)
    return [verdict for verdict in condemned if verdict.owner in claims.owned]


def can_pass_by(verdict: Verdict, snapshot: Snapshot, claims: Claims) -> bool:
    """Another sweep owns it, and has shown that it knows of this very process."""
    if verdict.owner in claims.owned:
        return False
    return verdict.job != snapshot.moment.job or claims.get(verdict.process.key, LOGGED[True]) is not None
