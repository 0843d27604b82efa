"""Adding up the log's events. Memory grows with the leaks, and not with the log."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

from gpuleash.cli.report import fields, leaks, logs, period
from gpuleash.cli.report.fields import Document, Value
from gpuleash.cli.report.leaks import Leak, Totals
from gpuleash.cli.report.selection import Selection
from gpuleash.cli.report.story import Story
from gpuleash.report import log

VERSION = 1
COUNTED_EVENTS = {"drain": "drains", "resume": "resumes", "survivor": "survivors"}
MOST_NAMES = 5

JobKey = tuple["int | None", int]  # With the uid, because job ids wrap around, and come back.


@dataclass
class Sum:
    leaks: int = 0
    gpu_hours: float = 0.0
    ended: int = 0
    finished: int = 0
    left: int = 0
    would_end: int = 0
    reclaimed_mib: int | None = None  # None: NVML gave no figure.
    would_reclaim_mib: int | None = None

    def add(self, totals: Totals, gpus: Collection[int]) -> None:
        self.leaks += 1
        self.gpu_hours += totals.pinned_seconds * max(1, len(gpus)) / 3600  # A device such as /dev/kfd has no number.
        for outcome, processes in totals.processes.items():
            vars(self)[outcome] += processes
        for key, mib in (("reclaimed_mib", totals.reclaimed_mib), ("would_reclaim_mib", totals.would_reclaim_mib)):
            if sizes := [mib[gpu] for gpu in gpus if gpu in mib]:
                vars(self)[key] = (vars(self)[key] or 0) + sum(sizes)

    def document(self) -> Document:
        return vars(self) | {"gpu_hours": round(self.gpu_hours, 9)}


class Tally:
    """Call `read` for each log, and then `document` once."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._story = Story()
        self._leaks: dict[tuple[str, str], Leak] = {}  # By node and id. They are counted once all logs are read.
        self._total = Sum()
        self._users: dict[int, Sum] = defaultdict(Sum)
        self._programs: dict[str, Sum] = defaultdict(Sum)
        self._jobs: dict[JobKey, Sum] = defaultdict(Sum)
        self._leaking_nodes: dict[str, Sum] = defaultdict(Sum)
        self._gpus: dict[tuple[str, int], Sum] = defaultdict(Sum)
        self._job_nodes: dict[JobKey, set[str]] = defaultdict(set)
        self._job_names: dict[JobKey, set[str]] = defaultdict(set)
        self._arrays: dict[JobKey, str] = {}
        self._user_names: dict[int, str] = {}
        self._nodes: set[str] = set()
        self._audits: set[str] = set()
        self._events: Counter[str] = Counter()
        self._untimed = 0
        self._span: tuple[datetime, datetime] | None = None
        self._files: list[Document] = []

    def read(self, path: str) -> None:
        file: Document = {"path": path, "lines": 0, "damaged_lines": 0, "newer_lines": 0, "error": None}
        self._files.append(file)
        try:
            for line in logs.entries(path):
                file["lines"] += 1
                try:
                    event = fields.typed(json.loads(line), dict)
                    if fields.typed(event["version"], int) > log.VERSION:
                        file["newer_lines"] += 1
                    else:
                        self._add(event)
                except fields.DAMAGE:
                    file["damaged_lines"] += 1
        except logs.CutShort:
            file["lines"] += 1
            file["damaged_lines"] += 1
        except OSError as error:
            file["error"] = error.strerror or str(error)
        if not file["error"] and 0 < file["lines"] == file["damaged_lines"] + file["newer_lines"]:
            newer = file["newer_lines"]
            file["error"] = "a newer gpuleash wrote it" if newer else "none of its lines is an event of gpuleash's log"

    def _add(self, event: log.Event) -> None:
        """Everything is checked before anything is counted."""
        time, selection = period.logged(fields.typed(event["time"], str)), self._selection
        kind, node = fields.typed(event["event"], str), fields.typed(event["node"], str)
        job, array = fields.optional(event.get("job"), int), fields.optional(event.get("array"), str)
        selection.learn(job, array)
        if kind in ("leak", "followed"):
            self._add_sighting(leaks.sighting(event, time), node)
        if not selection.has_time(time):
            return
        if selection.has_job(job, array):
            if selection.job and kind in ("verdict", "signal"):
                self._story.add(event, node, time)
            if selection.has_user(event.get("user"), event.get("uid")):
                self._events[kind] += 1
                if event.get("outcome") == "would-end":
                    self._audits.add("warn" if event.get("mode") == "warn" else "audit")
        self._span = (min(self._span[0], time), max(self._span[1], time)) if self._span else (time, time)
        self._nodes.add(node)

    def _add_sighting(self, seen: leaks.Sighting, node: str) -> None:
        leak = Leak(node, seen.owner)
        if seen.leak is not None:
            leak = self._leaks.setdefault((node, seen.leak), leak)
        leak.add(seen, self._selection)
        if seen.leak is None:
            self._untimed += self._count(leak)

    def _count(self, leak: Leak) -> bool:
        """Whether it was asked for."""
        owner, selection = leak.owner, self._selection
        wanted = selection.has_job(owner.job, owner.array) and selection.has_user(owner.user, owner.uid)
        if not (wanted and (totals := leak.totals(selection))):
            return False
        job, program = (owner.job, owner.uid), self._programs[owner.program or owner.name]
        for total in (self._total, self._users[owner.uid], program, self._jobs[job], self._leaking_nodes[leak.node]):
            total.add(totals, leak.gpus)
        for gpu in leak.gpus:
            self._gpus[leak.node, gpu].add(totals, [gpu])
        self._nodes.add(leak.node)
        self._job_nodes[job].add(leak.node)
        if len(self._job_names[job]) < MOST_NAMES:
            self._job_names[job].add(owner.name)
        if owner.user:
            self._user_names[owner.uid] = owner.user
        if owner.array:
            self._arrays[job] = owner.array
        return True

    def document(self) -> Document:
        def user(uid: int) -> Document:
            return {"user": self._user_names.get(uid), "uid": uid}

        def job(key: JobKey) -> Document:
            where = {"nodes": sorted(self._job_nodes[key]), "names": sorted(self._job_names[key])}
            return {"job": key[0], "array": self._arrays.get(key), **user(key[1]), **where}

        while self._leaks:
            self._count(self._leaks.popitem()[1])
        first, last = self._span or (None, None)
        times = {"since": self._selection.since, "until": self._selection.until, "first": first, "last": last}
        return {
            "version": VERSION,
            **{key: period.shown(time) for key, time in times.items()},
            "nodes": sorted(self._nodes),
            "total": self._total.document() | {name: self._events[kind] for kind, name in COUNTED_EVENTS.items()},
            "untimed_leaks": self._untimed,
            "audit_modes": sorted(self._audits),
            "by_user": [user(uid) | sums for uid, sums in _worst_first(self._users)],
            "by_program": [{"program": program} | sums for program, sums in _worst_first(self._programs)],
            "by_node": [{"node": node} | sums for node, sums in _worst_first(self._leaking_nodes)],
            "by_job": [job(key) | sums for key, sums in _worst_first(self._jobs)],
            "by_gpu": [{"node": node, "gpu": gpu} | sums for (node, gpu), sums in _worst_first(self._gpus)],
            "processes": self._story.processes(self._selection),
            **{key: sum(file[key] for file in self._files) for key in ("damaged_lines", "newer_lines")},
            "files": self._files,
        }


def _worst_first(sums: dict[Value, Sum]) -> list[tuple[Value, Document]]:
    def order(key: Value) -> tuple[float, int, int, int, str]:
        one = sums[key]
        mib = (one.reclaimed_mib or 0) + (one.would_reclaim_mib or 0)
        return -one.gpu_hours, -mib, -one.leaks, -(one.ended + one.finished + one.left + one.would_end), repr(key)

    return [(key, sums[key].document()) for key in sorted(sums, key=order)]
