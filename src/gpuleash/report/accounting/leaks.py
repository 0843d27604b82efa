"""Logs each leak at least once, also one that a killed sweep had begun. A leak is the leftovers of one owner."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping

from gpuleash.model import LONG_AGO, TERM, WORKED, Decision, Hook, Key, Note, Snapshot, Turn, device_set, gpu_numbers
from gpuleash.node import proc
from gpuleash.node.gpu_memory import Readings, may_pin
from gpuleash.node.gpus import label, label_of
from gpuleash.node.history import LOGGED, History
from gpuleash.report.accounting import open_leaks
from gpuleash.report.accounting.open_leaks import Leak
from gpuleash.report.accounting.release import RELEASE_SECONDS, Release, Verifier
from gpuleash.report.describe import clean, user_name
from gpuleash.report.log import Log
from gpuleash.report.words import ENDED, FINISHED, LEFT, VERBS, WOULD_END, owner_name
from gpuleash.text import processes

FOLLOW_SECONDS = 3600.0  # How often the log hears of a leak that is only watched.
HEALTH_RELEASE_SECONDS = 4.0
WATCHED_SECONDS = 4.5  # A leak that has done no work for this long is logged as idle.


class Accounting:
    def __init__(self, history: History, nvml: Readings, log: Log, hook: Hook) -> None:
        self._history, self._log, self._hook = history, log, hook
        self._verifier = Verifier(nvml, log.notice)
        self._leaks: dict[int, Leak] = {}  # By owner.
        self._present: dict[Key, Decision] = {}
        self._devices: dict[Key, frozenset[str]] = {}  # All that each process has been seen to hold.
        self._pins: dict[Key, frozenset[str]] = {}
        self._gone_at: dict[int, float] = {}  # By owner, while its memory is awaited.
        self._signalled: set[Key] = set()
        self.outcomes: dict[Key, str] = {}

    @property
    def awaits_memory(self) -> bool:
        return bool(self._gone_at)

    def note(self, turn: Turn) -> set[Key]:
        """Call it before any signal. Returns the leftovers that no sweep has logged yet."""
        self._present, fresh = {each.process.key: each for each in turn.owned}, set()
        received = self._take_over({each.owner_id for each in turn.owned} - self._leaks.keys())
        holders: dict[int, list[Decision]] = {}
        for leftover in sorted(turn.owned, key=lambda each: not each.process.devices):  # A holder names the leak.
            key, owner = leftover.process.key, leftover.owner_id
            if not self._is_uncounted(key) and (leftover.process.exiting or not proc.is_alive(*key)):
                continue  # It was going when it was found, so it is no leak. Or another sweep has counted it meanwhile.
            if owner not in self._leaks:
                self._leaks[owner] = received[owner] or _describe(leftover, turn.snapshot)
                self._write(owner)
            self._follow(leftover, turn.snapshot)
            holders.setdefault(owner, []).append(leftover)
            if self._history.add(
                key, LOGGED[leftover.enforced], leftover.job, leftover.process.devices, owner_id=owner
            ):
                fresh.add(key)
        for owner, each in holders.items():
            self._verifier.note_before(owner, {one.process.pid: one.pins for one in each if one.process.devices})
        return fresh

    def log_ahead(self, turn: Turn) -> None:
        """Call it before the signals. With no record in /run, no other sweep could log a leak for a killed one."""
        asked: dict[int, set[Key]] = {}
        for signal in turn.due:
            if signal.kind == TERM and self._hook.writes:
                asked.setdefault(signal.leftover.owner_id, set()).add(signal.leftover.process.key)
        for owner, keys in asked.items():
            if self._leaks.get(owner) and open_leaks.read(owner) is None:
                members = {key: note for key, note in self._members().get(owner, {}).items() if key in keys}
                self._record_leak(owner, ENDED, members, [], turn, ahead=True)
                self._log.flush()

    def note_signals(self, turn: Turn) -> None:
        """The history may forget them, since any sweep removes the notes on a process that has gone."""
        self._signalled.update(each.leftover.process.key for each in turn.sent)
        for each in (signal.leftover for signal in turn.sent):
            if each.process.key not in self._present and each.owner_id in self._leaks:  # A fork that no scan has seen.
                self._history.add(each.process.key, LOGGED[True], each.job, each.devices, owner_id=each.owner_id)
        for signal in turn.planned:  # Another sweep may send it, and tidy up, before this one looks again.
            key = signal.leftover.process.key
            if key not in self._present and (self._history.get(key, TERM) or signal.due < turn.snapshot.now + 1):
                self._signalled.add(key)

    def _follow(self, leftover: Decision, snapshot: Snapshot) -> None:
        leak, process = self._leaks[leftover.owner_id], leftover.process
        leak["mode"] = "enforce" if leftover.enforced else leftover.settings.mode
        self._devices[process.key] = device_set(self._devices.get(process.key, ()), process.devices)
        self._pins[process.key] = device_set(self._pins.get(process.key, ()), leftover.pins if process.devices else ())
        if process.devices and leftover.pins:
            leak["pinned_until"] = snapshot.now
            leak["gpus"] = sorted({*leak.get("gpus", ()), *gpu_numbers(leftover.pins)})
        elif process.devices:
            leak.setdefault("gpus", [])
        if self._history.get(process.key, WORKED):
            leak["worked"] = True
        elif leftover.dead_end_at <= snapshot.now or snapshot.now > snapshot.hook.time + WATCHED_SECONDS:
            leak["worked"] = leak.get("worked") or False

    def count(self, turn: Turn, but: Collection[int], last: bool) -> None:
        """Log what has become of each owner's processes, except for the owners in `but`."""
        if self._hook.unmarked and self._hook.writes:
            self._take_over_what_has_gone()
        members = self._members()
        self._gone_at = {owner: at for owner, at in self._gone_at.items() if owner not in but}
        for owner in self._leaks.keys() - but:
            self._count(owner, members.get(owner, {}) if self._leaks[owner] else {}, turn, last)
        self._log.flush()

    def _take_over_what_has_gone(self) -> None:
        """The leaks that a killed sweep, or an audit, left open."""
        if others := open_leaks.owners() - self._leaks.keys():
            members = self._members()
            over = [owner for owner in others if not any(proc.is_alive(*key) for key in members.get(owner, ()))]
            received = self._take_over([owner for owner in over if self._history.lock(owner)])
            self._leaks.update({owner: leak or {} for owner, leak in received.items()})

    def _members(self) -> dict[int, dict[Key, Note]]:
        """Returns, by owner, the processes that are yet to be counted."""
        members: dict[int, dict[Key, Note]] = {}
        for (pid, start, _), note in self._history.notes.items():
            if note.owner_id:
                members.setdefault(note.owner_id, {})[pid, start] = note
        return members

    def _take_over(self, owners: Collection[int]) -> dict[int, Leak | None]:
        """For owners whose locks this sweep has just got. Their last sweep may have gone on since this one's scan."""
        if not owners:
            return {}
        self._history.refresh()
        return {owner: open_leaks.read(owner) for owner in owners}

    def _forget(self, keys: Collection[Key]) -> None:
        for key in keys:
            for kind in LOGGED.values():
                self._history.drop(key, kind)

    def _is_uncounted(self, key: Key) -> bool:
        return any(self._history.get(key, kind) for kind in LOGGED.values())

    def _count(self, owner: int, members: dict[Key, Note], turn: Turn, last: bool) -> None:
        leak, snapshot = self._leaks[owner], turn.snapshot
        gone = {key for key in members if key not in self._present and not proc.is_alive(*key)}
        if not last and self._memory_may_yet_return(owner, gone, members, turn):
            return
        gone_at = self._gone_at.pop(owner, proc.now())
        groups, over = self._by_outcome(members, gone, last), len(gone) == len(members)
        for outcome, keys in sorted(groups.items(), key=lambda group: group[0] != ENDED):
            self.outcomes.update(dict.fromkeys(keys, outcome))
            self._log_leak(owner, outcome, {key: members[key] for key in keys}, gone_at, turn)
        if members and not groups and (over or _has_news(leak, snapshot)):
            self._log_followed(leak, members, over, snapshot)
            self._write(owner)
        if groups:  # Whoever waits for these notes to go then finds the log and the metrics written.
            self._log.publish()
        self._forget(gone)
        if over:
            self._close(owner)
        elif groups or last:
            self._write(owner)

    def _memory_may_yet_return(self, owner: int, gone: set[Key], members: dict[Key, Note], turn: Turn) -> bool:
        if not any(
            members[key].devices or self._devices.get(key) for key in gone if self._history.get(key, LOGGED[True])
        ):
            return False
        seconds = HEALTH_RELEASE_SECONDS if self._hook.resumes else RELEASE_SECONDS
        gone_at = self._gone_at.setdefault(owner, proc.now())
        return self._verifier.is_waiting(owner, gone_at, seconds, lambda gpu: self._is_alone(owner, gpu, turn))

    def _is_alone(self, owner: int, gpu: int, turn: Turn) -> bool:
        """Returns whether memory on the GPU that no live pid explains can only be this owner's."""
        if turn.snapshot.live and not proc.has_host_pids():  # In a container, NVML lists the host's pids.
            return False
        others = {each.process.pid: each.pins for each in turn.decisions if each.owner_id != owner}
        for kind in LOGGED.values():  # Other sweeps' leaks.
            theirs = {pid: note.devices for pid, note in self._history.living(kind).items() if note.owner_id != owner}
            others = theirs | others
        return not any(may_pin(devices, gpu) for devices in others.values())

    def _by_outcome(self, members: Collection[Key], gone: set[Key], last: bool) -> dict[str, list[Key]]:
        """Those that are to be logged now. What is only audited is logged at once, and what is left at the `last`."""
        groups: dict[str, list[Key]] = {}
        for key in members:
            if key in gone and self._history.get(key, LOGGED[True]):
                groups.setdefault(self._outcome(key), []).append(key)
            elif key in self._present:
                outcome = LEFT if self._present[key].enforced else WOULD_END
                if (last or outcome == WOULD_END) and self._history.add(key, outcome):
                    groups.setdefault(outcome, []).append(key)
        return groups

    def _close(self, owner: int) -> None:
        del self._leaks[owner]
        if self._hook.writes:
            open_leaks.remove(owner)
        self._history.unlock(owner)

    def outcomes_of(self, keys: Collection[Key]) -> dict[Key, str]:
        """Returns what has become of each. One that has gone counts as ended if any sweep was seen to signal it."""
        return {key: self._outcome(key) for key in keys}

    def _outcome(self, key: Key) -> str:
        if key in self.outcomes and (self.outcomes[key] != WOULD_END or not self._history.get(key, LOGGED[True])):
            return self.outcomes[key]
        if proc.is_alive(*key):
            return LEFT if self._history.get(key, LOGGED[True]) and not self._hook.dry_run else WOULD_END
        return ENDED if key in self._signalled or self._history.get(key, TERM) else FINISHED

    def _held_and_pinned(self, leak: Leak, members: Mapping[Key, Note]) -> tuple[frozenset[str], frozenset[str]]:
        """The devices of these processes. For one that only an earlier sweep saw, the leak's record says which GPUs."""
        held, pinned = set[str](), set[str]()
        for key, note in members.items():
            held |= note.devices | self._devices.get(key, frozenset())
            recorded = {f"nvidia{gpu}" for gpu in leak["gpus"]} if "gpus" in leak else note.devices
            pinned |= self._pins.get(key) or note.devices.intersection(recorded)
        return frozenset(held), frozenset(pinned)

    def _log_leak(self, owner: int, outcome: str, members: Mapping[Key, Note], gone_at: float, turn: Turn) -> None:
        """Log the leak, and what became of its memory on each GPU."""
        gone = gone_at if outcome in (ENDED, FINISHED) else None
        held, _ = self._held_and_pinned(self._leaks[owner], members)
        releases = self._verifier.releases(owner, gone, lambda gpu: self._is_alone(owner, gpu, turn)) if held else []
        self._record_leak(owner, outcome, members, releases, turn)
        for release in releases:
            holders = [key[0] for key in members if may_pin(self._pins.get(key, ()), release.gpu)]
            self._log_release(release, holders, label_of([release.gpu], turn.snapshot.smi_numbers))

    def _record_leak(
        self, owner: int, outcome: str, members: Mapping[Key, Note], releases: list[Release], turn: Turn, **more: bool
    ) -> None:
        leak = self._leaks[owner]
        held, pinned = self._held_and_pinned(leak, members)
        reclaimed = {str(each.gpu): each.reclaimed_mib for each in releases if each.reclaimed_mib is not None}
        facts = _facts(leak, turn.snapshot)
        whose = f"{owner_name(leak['job'], leak['step'])}, user {facts['user'] or leak['uid']}"
        message = f"{VERBS[outcome]} {processes(len(members))} of {whose}"
        message += f" ({label(pinned, turn.snapshot.smi_numbers)})" if pinned else ""
        message += f", and {sum(reclaimed.values())} MiB came back" if reclaimed else ""
        self._log.record(
            "leak",
            message,
            **facts,
            outcome=outcome,
            processes=len(members),
            devices=sorted(held),
            gpus=gpu_numbers(pinned),
            held_mib={str(each.gpu): each.held_mib for each in releases if each.held_mib is not None},
            reclaimed_mib=reclaimed,
            seconds=round(proc.now() - self._hook.time, 2),
            members=list(members),
            **more,
        )

    def _log_release(self, release: Release, holders: list[int], named: str) -> None:
        message = f"{named}: " + (release.problem or f"the leftovers held {release.held_mib} MiB")
        if release.remaining_mib is not None:
            message += f", and {release.reclaimed_mib} MiB came back"
        if release.dead_pids:
            message += f". NVML listed pid {release.dead_pids[0]}, which is dead: the holders were "
            message += f"{processes(len(holders))}, such as pid {holders[0]}" if holders else "not found"
        self._log.record("gpu", message, **release._asdict(), holders=holders)
        if release.released is False:
            self._log.notice(f"{named} still has {release.remaining_mib} MiB in use after the clean-up")

    def _log_followed(self, leak: Leak, members: Mapping[Key, Note], gone: bool, snapshot: Snapshot) -> None:
        held, pinned = self._held_and_pinned(leak, members)
        state = "have gone" if gone else "are still there"
        message = f"the leftovers of {owner_name(leak['job'], leak['step'])} {state}"
        facts = _facts(leak, snapshot)
        self._log.record("followed", message, **facts, gone=gone, devices=sorted(held), gpus=gpu_numbers(pinned))

    def _write(self, owner: int) -> None:
        if self._hook.writes:
            open_leaks.write(owner, self._leaks[owner])


def _describe(leftover: Decision, snapshot: Snapshot) -> Leak:
    process, step = leftover.process, leftover.step
    facts = {
        "reason": leftover.reason,
        "job": leftover.job,
        "array": snapshot.array_of(leftover.job),
        "step": step.name if step else None,
        "uid": process.uid,
        "user": snapshot.slurms_name_for(process.uid),
        "name": process.name,
        "program": process.program and clean(process.program),
        "script": process.script and clean(process.script),
        "mode": leftover.settings.mode,
        "reap_at": (step and step.reap_at) or leftover.settings.reap_at,
    }
    since = snapshot.now if leftover.since == LONG_AGO else min(leftover.since, snapshot.now)
    return open_leaks.begin(facts, since, snapshot.now)


def _has_news(leak: Leak, snapshot: Snapshot) -> bool:
    """Of a leak that is only audited: it has been watched and is known to work or not, or an hour has passed."""
    now_known = leak["mode"] != "enforce" and leak.get("worked") != leak.get("logged_worked")
    return bool(now_known or snapshot.now > leak["logged"] + FOLLOW_SECONDS)


def _facts(leak: Leak, snapshot: Snapshot) -> dict[str, object]:
    """The fields that every event about the leak has."""
    leak["logged"], leak["logged_worked"] = snapshot.now, leak.get("worked")
    boot, until = time.time() - proc.now(), max(leak["since"], leak["pinned_until"])
    return {key: leak.get(key) for key in ("leak", *open_leaks.FACTS, "script", "worked")} | {
        "user": user_name(leak["uid"], snapshot) or leak["user"],
        "reap_at": leak["reap_at"],
        "pinned_seconds": round(until - leak["since"], 2),
        "pinned_from": round(boot + leak["since"], 2),
        "pinned_until": round(boot + until, 2),
    }
