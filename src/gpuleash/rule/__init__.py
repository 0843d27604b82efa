"""The four questions, as pure functions of a snapshot. docs/kill-rule.md has them in words."""

from __future__ import annotations

from gpuleash.model import Snapshot, Verdict
from gpuleash.rule import depends, finished, whose


def decide(snapshot: Snapshot) -> list[Verdict]:
    """One verdict per suspect. `finished.plan` then says when each is signalled, and `waits` who waits for that."""
    verdicts = whose.judge(snapshot)
    verdicts = finished.condemn_dead_ranks(verdicts, snapshot)
    return list(depends.spare_what_is_used(verdicts, snapshot).values())
