"""From verdicts to targets: how long each may take to finish, and whose progress counts as its own."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from gpuleash.end.loop import Sight, Target
from gpuleash.end.progress import PATIENT_SECONDS, QUIET_SECONDS
from gpuleash.model import Snapshot
from gpuleash.node import proc
from gpuleash.node.claims import SEEN, Claims
from gpuleash.rule.decide import END, Verdict

# It can inherit a GPU from PyTorch. It removes files in /dev/shm some seconds after its last client has gone.
JANITOR = "torch_shm_manag"


class Targets:
    def __init__(self, snapshot: Snapshot, claims: Claims, grace: float) -> None:
        self._snapshot, self._claims, self._grace = snapshot, claims, grace
        self._first_seen: dict[Hashable, float] = {}

    def sight(self, verdicts: list[Verdict]) -> Sight:
        owners = {verdict.process.pid: verdict.owner for verdict in verdicts}
        trees = {verdict.process.pid: self._tree(verdict, owners) for verdict in verdicts}
        condemned = [verdict for verdict in verdicts if verdict.action == END]
        patient = {verdict.owner for verdict in condemned if self._may_have_been_asked_to_save(verdict)}
        targets = [self._target(v, trees[v.process.pid], v.owner in patient) for v in condemned]
        families = {trees[target.pid]: target.family for target in targets if target.urgent}
        urgent = {target.pid for target in targets if target.urgent}
        kin: dict[Hashable, list[int]] = {}
        for verdict in verdicts:
            pid = verdict.process.pid
            if pid not in urgent and trees[pid] in families:  # A trainer that waits for its own gzip is still saving.
                kin.setdefault(families[trees[pid]], []).append(pid)
            elif verdict.reason == "step-live" and verdict.row == 3:  # Another task's orphan may be the one that saves.
                kin.setdefault((True, verdict.owner), []).append(pid)
        return Sight(targets, self._snapshot.settled, kin)

    def _may_have_been_asked_to_save(self, verdict: Verdict) -> bool:
        if verdict.step is None or verdict.step.gentle or self._snapshot.moment.gentle:
            return True
        # The shim never learns of `scancel --batch`, nor of a signal that the script sends itself.
        return verdict.step.name == "batch" and verdict.urgent and verdict.process.may_save

    def _tree(self, verdict: Verdict, owners: Mapping[int, Hashable]) -> int:
        """The topmost process above it that has the same owner."""
        line = (verdict.process, *self._snapshot.ancestors(verdict.process))
        return [process.pid for process in line if owners.get(process.pid) == verdict.owner][-1]

    def _target(self, verdict: Verdict, tree: int, patient: bool) -> Target:
        process, grace = verdict.process, self._grace
        urgent = verdict.urgent and process.name != JANITOR
        family: Hashable
        if verdict.reason == "hidden-task":  # It has missed Slurm's SIGTERM, and Slurm drains the node if it stays.
            family, quiet, grace = tree, 0.0, min(grace, self._snapshot.moment.limit)
        elif not urgent:  # The stages of a pipeline are siblings.
            family, quiet = verdict.job, PATIENT_SECONDS
        elif patient:  # One rank may wait at a barrier while another saves.
            family, quiet = verdict.owner, PATIENT_SECONDS
        else:
            family, quiet = tree, QUIET_SECONDS
        since = self._seen(verdict) if verdict.since is None else verdict.since
        pid, start = process.key
        return Target(
            pid, start, process.ppid, since + grace, quiet, (urgent, family), urgent, verdict.job, process.devices
        )

    def _seen(self, verdict: Verdict) -> float:
        """When any sweep first saw a leftover of this owner."""
        claim = self._claims.get(verdict.process.key, SEEN)
        return self._first_seen.setdefault(verdict.owner, claim.time if claim else proc.now())
