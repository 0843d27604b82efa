"""Adding up the log's events. Memory grows with the users, jobs and GPUs that leaked, and not with the log."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from gpuleash.cli.report import logs, period
from gpuleash.output import log
from gpuleash.output.events import ENDED, FINISHED, LEFT, WOULD_END

VERSION = 1
OUTCOMES = {ENDED: "ended", FINISHED: "finished", LEFT: "left", WOULD_END: "would_end"}
COUNTED_EVENTS = {"drain": "drains", "resume": "resumes", "survivor": "survivors"}
MOST_NAMES = 5

Document = dict[str, Any]  # docs/commands.md lists the fields.
Value = TypeVar("Value")


class Selection(NamedTuple):
    since: datetime | None = None
    until: datetime | None = None
    user: str | None = None
    job: int | None = None


class Leak(NamedTuple):
    node: str
    uid: int
    user: str | None
    job: int | None
    name: str
    outcome: str
    processes: int
    gpus: list[int]
    mib: dict[int, int]  # By GPU: what came back, or in an audit what was held.


@dataclass
class Sum:
    leaks: int = 0
    ended: int = 0
    finished: int = 0
    left: int = 0
    would_end: int = 0
    reclaimed_mib: int | None = None  # None: NVML gave no figure.
    would_reclaim_mib: int | None = None

    def add(self, leak: Leak, sizes: list[int]) -> None:
        self.leaks += 1
        vars(self)[OUTCOMES[leak.outcome]] += leak.processes
        if sizes and leak.outcome == WOULD_END:
            self.would_reclaim_mib = (self.would_reclaim_mib or 0) + sum(sizes)
        elif sizes:
            self.reclaimed_mib = (self.reclaimed_mib or 0) + sum(sizes)


class Tally:
    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._total = Sum()
        self._users: dict[int, Sum] = defaultdict(Sum)
        self._jobs: dict[tuple[int | None, int], Sum] = defaultdict(Sum)  # Job ids wrap around, and come back.
        self._gpus: dict[tuple[str, int], Sum] = defaultdict(Sum)
        self._job_nodes: dict[tuple[int | None, int], set[str]] = defaultdict(set)
        self._job_names: dict[tuple[int | None, int], set[str]] = defaultdict(set)
        self._user_names: dict[int, str] = {}
        self._nodes: set[str] = set()
        self._events: Counter[str] = Counter()
        self._span: tuple[datetime, datetime] | None = None
        self._files: list[Document] = []

    def read(self, path: str) -> None:
        file: Document = {"path": path, "lines": 0, "damaged_lines": 0, "newer_lines": 0, "error": None}
        self._files.append(file)
        try:
            for line in logs.lines(path):
                file["lines"] += 1
                try:
                    event = _typed(json.loads(line), dict)
                    if _typed(event["version"], int) > log.VERSION:
                        file["newer_lines"] += 1
                    else:
                        self._add(event)
                except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
                    file["damaged_lines"] += 1
        except logs.CutShort:
            file["lines"] += 1
            file["damaged_lines"] += 1
        except OSError as error:
            file["error"] = error.strerror or str(error)

    def _add(self, event: log.Event) -> None:
        """Everything is checked before anything is counted."""
        time = period.logged(_typed(event["time"], str))
        kind, node = _typed(event["event"], str), _typed(event["node"], str)
        leak = _leak(event, node) if kind == "leak" else None
        since, until, user, job = self._selection
        if (since and time < since) or (until and time >= until):
            return
        self._span = (min(self._span[0], time), max(self._span[1], time)) if self._span else (time, time)
        self._nodes.add(node)
        if job not in (None, event.get("job")) or user not in (None, event.get("user"), str(event.get("uid"))):
            return
        if kind in COUNTED_EVENTS:
            self._events[kind] += 1
        if leak:
            self._add_leak(leak)

    def _add_leak(self, leak: Leak) -> None:
        job = leak.job, leak.uid
        for total in (self._total, self._users[leak.uid], self._jobs[job]):
            total.add(leak, list(leak.mib.values()))
        for gpu in {*leak.gpus, *leak.mib}:
            self._gpus[leak.node, gpu].add(leak, [leak.mib[gpu]] if gpu in leak.mib else [])
        self._job_nodes[job].add(leak.node)
        if len(self._job_names[job]) < MOST_NAMES:
            self._job_names[job].add(leak.name)
        if leak.user:
            self._user_names[leak.uid] = leak.user

    def document(self) -> Document:
        def user(uid: int) -> Document:
            return {"user": self._user_names.get(uid), "uid": uid}

        def job(key: tuple[int | None, int]) -> Document:
            where = {"nodes": sorted(self._job_nodes[key]), "names": sorted(self._job_names[key])}
            return {"job": key[0], **user(key[1]), **where}

        first, last = self._span or (None, None)
        times = {"since": self._selection.since, "until": self._selection.until, "first": first, "last": last}
        return {
            "version": VERSION,
            **{key: period.shown(time) for key, time in times.items()},
            "nodes": sorted(self._nodes),
            "total": vars(self._total) | {name: self._events[kind] for kind, name in COUNTED_EVENTS.items()},
            "by_user": [user(uid) | sums for uid, sums in _worst_first(self._users)],
            "by_job": [job(key) | sums for key, sums in _worst_first(self._jobs)],
            "by_gpu": [{"node": node, "gpu": gpu} | sums for (node, gpu), sums in _worst_first(self._gpus)],
            **{key: sum(file[key] for file in self._files) for key in ("damaged_lines", "newer_lines")},
            "files": self._files,
        }


def _worst_first(sums: dict[Value, Sum]) -> list[tuple[Value, Document]]:
    def order(key: Value) -> tuple[int, int, int, str]:
        one = sums[key]
        mib = (one.reclaimed_mib or 0) + (one.would_reclaim_mib or 0)
        return -mib, -one.leaks, -(one.ended + one.finished + one.left + one.would_end), repr(key)

    return [(key, vars(sums[key])) for key in sorted(sums, key=order)]


def _leak(event: log.Event, node: str) -> Leak:
    if (outcome := event["outcome"]) not in OUTCOMES:
        raise ValueError(outcome)
    sizes = _typed(event["held_mib" if outcome == WOULD_END else "reclaimed_mib"], dict)
    return Leak(
        node=node,
        uid=_count(event["uid"]),
        user=None if event["user"] is None else _typed(event["user"], str),
        job=None if event["job"] is None else _count(event["job"]),
        name=_typed(event["name"], str),
        outcome=outcome,
        processes=_count(event["processes"]),
        gpus=[_count(gpu) for gpu in _typed(event["gpus"], list)],
        mib={_count(int(gpu)): _count(mib) for gpu, mib in sizes.items()},
    )


def _typed(value: object, kind: type[Value]) -> Value:
    if not isinstance(value, kind) or isinstance(value, bool):
        raise TypeError(kind)
    return value


def _count(value: object) -> int:
    if not 0 <= (number := _typed(value, int)) < 1 << 63:
        raise ValueError(number)
    return number
