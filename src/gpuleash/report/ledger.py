"""Counts each leak once, also one that a killed sweep had begun."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from gpuleash.hooks.table import Moment
from gpuleash.kill import custody
from gpuleash.model import LONG_AGO, TERM, Claim, Key, Snapshot, Verdict, gpu_numbers
from gpuleash.node import proc
from gpuleash.node.claims import LOGGED, Claims
from gpuleash.node.gpus import label
from gpuleash.node.meter import may_pin
from gpuleash.report import handover
from gpuleash.report.describe import clean, user_name
from gpuleash.report.handover import Leak
from gpuleash.report.log import Log
from gpuleash.report.release import Release
from gpuleash.report.words import ENDED, FINISHED, LEFT, VERBS, WOULD_END, owner_name
from gpuleash.rule import waits
from gpuleash.text import processes

FOLLOW_SECONDS = 3600.0  # How often the log hears of a leak that is only watched.

Releases = Callable[[int, bool], list[Release]]  # For an owner, and whether its holders are gone.


class Ledger:
    def __init__(self, claims: Claims, journal: Log, moment: Moment) -> None:
        self._claims, self._journal, self._moment = claims, journal, moment
        self._leaks: dict[int, Leak] = {}
        self._present: dict[Key, Verdict] = {}
        self._devices: dict[Key, frozenset[str]] = {}
        self.outcomes: dict[Key, str] = {}

    def note(self, owned: Sequence[Verdict], snapshot: Snapshot) -> set[Key]:
        """Returns those that no sweep has logged yet."""
        self._present, fresh = {verdict.process.key: verdict for verdict in owned}, set()
        received = self._take_over({verdict.owner for verdict in owned} - self._leaks.keys())
        for verdict in sorted(owned, key=lambda verdict: not verdict.process.devices):
            key, owner = verdict.process.key, verdict.owner
            if not (self._is_uncounted(key) or proc.is_alive(*key)):  # Another sweep may have counted it meanwhile.
                continue
            if owner not in self._leaks:
                self._leaks[owner] = received[owner] or _describe(verdict, snapshot)
                self._write(owner)
            self._leaks[owner]["mode"] = verdict.settings.mode
            if verdict.process.devices and waits.pins(verdict, snapshot):
                self._leaks[owner]["pinned_until"] = snapshot.now
            self._devices[key] = self._devices.get(key, frozenset()) | verdict.process.devices
            kind = LOGGED[custody.acts_on(verdict, self._moment)]
            if self._claims.take(key, kind, verdict.job, verdict.process.devices, owner=owner):
                fresh.add(key)
        return fresh

    def count(self, snapshot: Snapshot, releases: Releases, but: Collection[int], last: bool) -> None:
        """Log what has become of each owner's processes, once none of them pins memory, and at the `last`."""
        if self._moment.kind.strangers and self._moment.writes and (others := handover.owners() - self._leaks.keys()):
            members = self._members()
            over = [owner for owner in others if not any(proc.is_alive(*key) for key in members.get(owner, ()))]
            received = self._take_over([owner for owner in over if self._claims.own(owner)])
            self._leaks.update({owner: leak or {} for owner, leak in received.items()})
        members = self._members()
        for owner in self._leaks.keys() - but:
            self._count(owner, members.get(owner, {}) if self._leaks[owner] else {}, snapshot, releases, last)
        self._journal.flush()

    def _members(self) -> dict[int, dict[Key, Claim]]:
        """By owner, the processes that are yet to be counted."""
        members: dict[int, dict[Key, Claim]] = {}
        for (pid, start, _), claim in self._claims.known.items():
            if claim.owner:
                members.setdefault(claim.owner, {})[pid, start] = claim
        return members

    def _take_over(self, owners: Collection[int]) -> dict[int, Leak | None]:
        """For owners whose locks this sweep has just got. Their last sweep may have gone on since this one's look."""
        if not owners:
            return {}
        self._claims.refresh()
        members, leaks = self._members(), {}
        for owner in owners:
            gone = {key: claim for key, claim in members.get(owner, {}).items() if not proc.is_alive(*key)}
            leaks[owner] = handover.receive(owner, gone, self._journal)
            self._forget(gone.keys() & handover.outcomes({claim.job for claim in gone.values()}, self._journal).keys())
        return leaks

    def _forget(self, keys: Collection[Key]) -> None:
        for key in keys:
            for kind in LOGGED.values():
                self._claims.drop(key, kind)

    def _is_uncounted(self, key: Key) -> bool:
        return any(self._claims.get(key, kind) for kind in LOGGED.values())

    def _count(self, owner: int, members: dict[Key, Claim], snapshot: Snapshot, releases: Releases, last: bool) -> None:
        leak, groups = self._leaks[owner], dict[str, list[Key]]()
        gone = [key for key in members if key not in self._present and not proc.is_alive(*key)]
        for key in members:
            acts = key in self._present and custody.acts_on(self._present[key], self._moment)
            if key in gone and self._claims.get(key, LOGGED[True]):
                groups.setdefault(self._outcome(key), []).append(key)
            elif key in self._present and (last or not acts) and self._claims.take(key, LEFT if acts else WOULD_END):
                groups.setdefault(LEFT if acts else WOULD_END, []).append(key)
        devices = {key: claim.devices | self._devices.get(key, frozenset()) for key, claim in members.items()}
        for outcome, keys in sorted(groups.items(), key=lambda group: group[0] != ENDED):
            self.outcomes.update(dict.fromkeys(keys, outcome))
            holders = {key[0]: devices[key] for key in keys if devices[key]}
            figures = releases(owner, outcome in (ENDED, FINISHED)) if holders else []
            self._log(leak, outcome, keys, holders, figures, snapshot)
        over = len(gone) == len(members)
        if members and not groups and (over or snapshot.now > leak["logged"] + FOLLOW_SECONDS):
            self._log_followed(leak, frozenset().union(*devices.values()), over, snapshot)
        if groups:  # Whoever waits for these claims to go then finds the log and the metrics written.
            self._journal.publish()
        self._forget(gone)
        if over:
            del self._leaks[owner]
            if self._moment.writes:
                handover.remove(owner)
            self._claims.disown(owner)
        elif groups or last:
            self._write(owner)

    def outcomes_of(self, jobs: Mapping[Key, int | None]) -> dict[Key, str]:
        """A sweep that has counted a process removes its claims, so the log speaks for those that another ended."""
        logged = handover.outcomes({job for key, job in jobs.items() if key not in self.outcomes}, self._journal)
        return {key: logged.get(key) or self._outcome(key) for key in jobs}

    def _outcome(self, key: Key) -> str:
        if key in self.outcomes and (self.outcomes[key] != WOULD_END or not self._claims.get(key, LOGGED[True])):
            return self.outcomes[key]
        if proc.is_alive(*key):
            return LEFT if self._claims.get(key, LOGGED[True]) and not self._moment.dry_run else WOULD_END
        return ENDED if self._claims.get(key, TERM) else FINISHED

    def _log(
        self,
        leak: Leak,
        outcome: str,
        keys: list[Key],
        holders: dict[int, frozenset[str]],
        releases: list[Release],
        snapshot: Snapshot,
    ) -> None:
        devices, facts = frozenset().union(*holders.values()), _facts(leak, snapshot)
        reclaimed = {str(r.gpu): r.reclaimed_mib for r in releases if r.reclaimed_mib is not None}
        whose = f"{owner_name(leak['job'], leak['step'])}, user {facts['user'] or leak['uid']}"
        message = f"{VERBS[outcome]} {processes(len(keys))} of {whose}" + f" ({label(devices)})" * bool(devices)
        message += f", and {sum(reclaimed.values())} MiB came back" if reclaimed else ""
        self._journal.record(
            "leak", message, **facts, outcome=outcome, processes=len(keys), devices=sorted(devices),
            gpus=gpu_numbers(devices), held_mib={str(r.gpu): r.held_mib for r in releases if r.held_mib is not None},
            reclaimed_mib=reclaimed, seconds=round(proc.now() - self._moment.time, 2), members=keys,
        )  # fmt: skip
        for release in releases:
            self._log_release(release, [pid for pid, held in holders.items() if may_pin(held, release.gpu)])

    def _log_release(self, release: Release, holders: list[int]) -> None:
        message = f"GPU {release.gpu}: " + (release.problem or f"the leftovers held {release.held_mib} MiB")
        if release.remaining_mib is not None:
            message += f", and {release.reclaimed_mib} MiB came back"
        if release.dead_pids:
            message += f". NVML blamed pid {release.dead_pids[0]}, which is dead: the holders were "
            message += f"{processes(len(holders))}, such as pid {holders[0]}" if holders else "not found"
        self._journal.record("gpu", message, **release._asdict(), holders=holders)
        if release.released is False:
            self._journal.notice(f"GPU {release.gpu} still has {release.remaining_mib} MiB in use after the sweep")

    def _log_followed(self, leak: Leak, devices: frozenset[str], gone: bool, snapshot: Snapshot) -> None:
        message = (
            f"the leftovers of {owner_name(leak['job'], leak['step'])} {'have gone' if gone else 'are still there'}"
        )
        facts = _facts(leak, snapshot)
        self._journal.record(
            "followed", message, **facts, gone=gone, devices=sorted(devices), gpus=gpu_numbers(devices)
        )

    def _write(self, owner: int) -> None:
        if self._moment.writes:
            handover.write(owner, self._leaks[owner])


def _describe(verdict: Verdict, snapshot: Snapshot) -> Leak:
    process = verdict.process
    since = snapshot.now if verdict.since is None or verdict.since == LONG_AGO else verdict.since
    facts = {
        "reason": verdict.reason, "job": verdict.job, "array": snapshot.array_of(verdict.job),
        "step": verdict.step.name if verdict.step else None, "uid": process.uid,
        "user": snapshot.slurms_name_for(process.uid), "name": process.name,
        "program": process.program and clean(process.program), "mode": verdict.settings.mode,
    }  # fmt: skip
    return handover.begin(facts, since, snapshot.now)


def _facts(leak: Leak, snapshot: Snapshot) -> dict[str, object]:
    leak["logged"] = snapshot.now
    pinned = round(max(0, leak["pinned_until"] - leak["since"]), 2)
    user = user_name(leak["uid"], snapshot) or leak["user"]
    return {key: leak[key] for key in ("leak", *handover.FACTS)} | {"user": user, "pinned_seconds": pinned}
