"""From verdicts to targets: how long each may take to finish, and whose progress counts as its own."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from gpuleash import procfs
from gpuleash.claims import SEEN, Claims
from gpuleash.decide import END, Verdict
from gpuleash.end import Sight, Target
from gpuleash.progress import PATIENT_SECONDS, QUIET_SECONDS
from gpuleash.snapshot import Snapshot


class Targets:
    def __init__(self, snapshot: Snapshot, claims: Claims, grace: float) -> None:
        self._snapshot, self._claims, self._grace = snapshot, claims, grace
        self._first_seen: dict[Hashable, float] = {}

    def sight(self, verdicts: list[Verdict]) -> Sight:
        owners = {verdict.process.pid: verdict.owner for verdict in verdicts}
        trees = {verdict.process.pid: self._tree(verdict, owners) for verdict in verdicts}
        targets = [self._target(v, trees[v.process.pid]) for v in verdicts if v.action == END]
        # A trainer that waits for its own gzip is still saving.
        families = {trees[target.pid]: target.family for target in targets if target.urgent}
        urgent = {target.pid for target in targets if target.urgent}
        kin: dict[Hashable, list[int]] = {}
        for pid, tree in trees.items():
            if tree in families and pid not in urgent:
                kin.setdefault(families[tree], []).append(pid)
        return Sight(targets, self._snapshot.settled, kin)

    def _tree(self, verdict: Verdict, owners: Mapping[int, Hashable]) -> int:
        """The topmost process above it that has the same owner."""
        line = (verdict.process, *self._snapshot.ancestors(verdict.process))
        return [process.pid for process in line if owners.get(process.pid) == verdict.owner][-1]

    def _target(self, verdict: Verdict, tree: int) -> Target:
        process, grace = verdict.process, self._grace
        family: Hashable
        if verdict.reason == "hidden-task":  # It has missed Slurm's SIGTERM, and Slurm drains the node if it stays.
            family, quiet, grace = tree, 0.0, min(grace, self._snapshot.moment.limit)
        elif not verdict.urgent:  # The stages of a pipeline are siblings.
            family, quiet = verdict.job, PATIENT_SECONDS
        elif verdict.step is None or verdict.step.gentle or self._snapshot.moment.gentle:
            # One rank may wait at a barrier while another saves. With no record, a signal cannot be ruled out.
            family, quiet = verdict.owner, PATIENT_SECONDS
        else:
            family, quiet = tree, QUIET_SECONDS
        since = self._seen(verdict) if verdict.since is None else verdict.since
        return Target(
            *process.key, process.ppid, since + grace, quiet, (verdict.urgent, family),
            verdict.urgent, verdict.job, process.devices,
        )  # fmt: skip

    def _seen(self, verdict: Verdict) -> float:
        """When any sweep first saw a leftover of this owner."""
        claim = self._claims.get(verdict.process.key, SEEN)
        return self._first_seen.setdefault(verdict.owner, claim.time if claim else procfs.now())
