"""Report: what a sweep saw and did, as events. Each thing is logged once, however many sweeps see it."""

from __future__ import annotations

import signal
from collections.abc import Collection, Hashable, Sequence

from gpuleash.end.loop import Target
from gpuleash.end.verify import Release, may_pin
from gpuleash.model import Snapshot
from gpuleash.node import proc
from gpuleash.node.claims import SEEN, TERM, Claims
from gpuleash.node.gpus import gpu_numbers, label
from gpuleash.output.describe import Entry, describe, user_names
from gpuleash.output.log import Journal
from gpuleash.rule.decide import CANNOT_SEE, END, Verdict
from gpuleash.text import processes

MOST_VERDICTS = 20000  # Per sweep. A fork loop must not fill the disk.
BATCH = 500  # Verdicts are written this many at a time, which bounds the hook's memory.
ENDED, FINISHED, WOULD_END, LEFT = "ended", "finished", "would-end", "left"
VERBS = {ENDED: "ended", FINISHED: "let finish", WOULD_END: "would end", LEFT: "could not yet end"}

Key = tuple[int, int]


def owner_name(job: int | None, step: str | None) -> str:
    return f"step {job}.{step}" if step else f"job {job}" if job else "no job"


class Report:
    """With `keep`, the verdicts also stay in `entries`, for a person who ran the sweep."""

    def __init__(self, snapshot: Snapshot, claims: Claims, journal: Journal, acts: bool, keep: bool) -> None:
        self._snapshot, self._claims, self._journal = snapshot, claims, journal
        self._acts, self._keep = acts, keep
        self._began = proc.now()
        self._noted: set[tuple[Key, str]] = set()
        self._pending: list[Verdict] = []
        self.condemned: dict[Key, Verdict] = {}
        self.entries: list[Entry] = []

    def note(self, verdicts: Sequence[Verdict]) -> None:
        """Cheap, so that the first look is not held up. `write_verdicts` does the rest."""
        for verdict in verdicts:
            key = verdict.process.key
            if verdict.action == END:
                self._claims.take(key, SEEN)
                if key not in self.condemned or verdict.process.devices:
                    self.condemned[key] = verdict
            worth_saying = verdict.process.devices or verdict.action in (END, CANNOT_SEE)
            if not worth_saying or (key, verdict.action) in self._noted or verdict.reason == "system":
                continue
            self._noted.add((key, verdict.action))
            if len(self._noted) > MOST_VERDICTS:
                self._journal.notice(f"only the first {MOST_VERDICTS} verdicts of this sweep are logged")
            else:
                self._pending.append(verdict)

    def write_verdicts(self) -> None:
        """Call it before their first signal: a dead process has no command line."""
        pending, self._pending = self._pending, []
        mode = "" if self._acts else "would-"
        fresh = {v.process.key for v in pending if self._claims.take(v.process.key, f"log-{mode}{v.action}")}
        wanted = [verdict for verdict in pending if self._keep or verdict.process.key in fresh]
        for first in range(0, len(wanted), BATCH):
            batch = wanted[first : first + BATCH]
            for verdict, entry in zip(batch, describe(batch, self._snapshot)):
                if verdict.process.key in fresh:
                    message = f"{verdict.action}: pid {entry['pid']} of {owner_name(entry['job'], entry['step'])}"
                    self._journal.record("verdict", f"{message}, because {entry['why']}", **entry)
                if self._keep:
                    self.entries.append(entry)
            self._journal.flush()
        if unseen := [v.process for v in wanted if v.action == CANNOT_SEE]:
            cause = unseen[0].unseen or "it may be exempt"
            self._journal.notice(f"cannot see {processes(len(unseen))}, such as pid {unseen[0].pid}: {cause}")

    def signalled(self, number: signal.Signals, targets: Sequence[Target]) -> None:
        for job in {target.job for target in targets}:
            pids = [target.pid for target in targets if target.job == job]
            message = f"sent {number.name} to {processes(len(pids))} of {owner_name(job, None)}"
            self._journal.record("signal", message, signal=number.name, pids=pids, job=job)
        self._journal.flush()

    def outcome(self, key: Key, left: Collection[Key]) -> str:
        if not self._acts:
            return WOULD_END
        return LEFT if key in left else ENDED if self._claims.get(key, TERM) else FINISHED

    def leaks(self, left: Collection[Key], releases: Sequence[Release]) -> None:
        """One event per owner and outcome. A GPU's memory goes to the first that held it, so that sums are right."""
        groups: dict[tuple[Hashable, str], list[Verdict]] = {}
        for key, verdict in self.condemned.items():
            outcome = self.outcome(key, left)
            if self._claims.is_mine_to_report(key) and (
                outcome in (ENDED, FINISHED) or self._claims.take(key, outcome)
            ):
                groups.setdefault((verdict.owner, outcome), []).append(verdict)
        unclaimed = list(releases)
        for (_, outcome), members in sorted(groups.items(), key=lambda group: group[0][1] != ENDED):
            devices = frozenset().union(*(verdict.process.devices for verdict in members))
            theirs = [release for release in unclaimed if may_pin(devices, release.gpu)]
            unclaimed = [release for release in unclaimed if release not in theirs]
            self._leak(members, outcome, devices, theirs)

    def _leak(self, members: list[Verdict], outcome: str, devices: frozenset[str], releases: list[Release]) -> None:
        first = members[0]
        uid, step = first.process.uid, first.step.name if first.step else None
        user = user_names([uid])[uid]
        reclaimed = {str(r.gpu): r.reclaimed_mib for r in releases if r.reclaimed_mib is not None}
        message = f"{VERBS[outcome]} {processes(len(members))} of {owner_name(first.job, step)}, user {user or uid}"
        message += f" ({label(devices)})" if devices else ""
        message += f", and {sum(reclaimed.values())} MiB came back" if reclaimed else ""
        self._journal.record(
            "leak", message, outcome=outcome, reason=first.reason, job=first.job, step=step, uid=uid, user=user,
            processes=len(members), name=first.process.name, devices=sorted(devices), gpus=gpu_numbers(devices),
            held_mib={str(r.gpu): r.held_mib for r in releases if r.held_mib is not None}, reclaimed_mib=reclaimed,
            seconds=round(proc.now() - self._began, 2),
        )  # fmt: skip
        for release in releases:
            self._release(release, [v.process.pid for v in members if may_pin(v.process.devices, release.gpu)])

    def _release(self, release: Release, holders: list[int]) -> None:
        held = release.problem or f"the leftovers held {release.held_mib} MiB"
        message = f"GPU {release.gpu}: {held}"
        if release.remaining_mib is not None:
            message += f", and {release.reclaimed_mib} MiB came back"
        if release.dead_pids:
            message += f". NVML blamed pid {release.dead_pids[0]}, which is dead: the holders were "
            message += f"{processes(len(holders))}, such as pid {holders[0]}" if holders else "not found"
        self._journal.record("gpu", message, **release._asdict(), holders=holders)
        if release.released is False:
            self._journal.notice(f"GPU {release.gpu} still has {release.remaining_mib} MiB in use after the sweep")

    def survivors(self, survivors: Sequence[Verdict]) -> None:
        for verdict in survivors:
            process = verdict.process
            if self._claims.take(process.key, "survivor"):
                holds = f", and holds {label(process.devices)}" if process.devices else ""
                self._journal.record(
                    "survivor", f"pid {process.pid} of {owner_name(verdict.job, None)} outlived SIGKILL{holds}",
                    pid=process.pid, job=verdict.job, uid=process.uid, row=verdict.row,
                    devices=sorted(process.devices), gpus=gpu_numbers(process.devices),
                )  # fmt: skip
