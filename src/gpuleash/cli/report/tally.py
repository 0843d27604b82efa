"""From the lines of the logs to the report's document."""

from __future__ import annotations

import json
import sqlite3
from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from itertools import groupby

from gpuleash.cli.doctor import decoy
from gpuleash.cli.report import fields, leaks, logs, period
from gpuleash.cli.report.fields import Document
from gpuleash.cli.report.leaks import Sighting
from gpuleash.cli.report.selection import Selection
from gpuleash.cli.report.spool import Spool
from gpuleash.cli.report.story import Story
from gpuleash.cli.report.sums import Sums
from gpuleash.report import log

VERSION = 1
COUNTED_EVENTS = {"drain": "drains", "resume": "resumes", "survivor": "survivors"}


class Tally:
    """Call `read` for each log, and then `document` once."""

    def __init__(self, selection: Selection, database: sqlite3.Connection) -> None:
        self._selection = selection
        self._story = Story()
        self._sightings: Spool[Sighting] = Spool(database, "leak", "time", "after_audit")
        self._sums = Sums(database)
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
        if event.get("name") == decoy.NAME and not selection.job:  # The leaks of `doctor --prove` are no user's.
            return
        if kind in ("leak", "followed"):
            self._add_sighting(leaks.sighting(event, node, time.timestamp()))
        if not selection.has_time(time.timestamp()):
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

    def _add_sighting(self, seen: Sighting) -> None:
        if seen.leak is not None:
            audited = seen.result is not None and seen.result.outcome in leaks.HELD_MIB
            self._sightings.add(seen, ascii(_leak_id(seen)), seen.time, not audited)
        elif self._count([seen]):
            self._untimed += 1

    def _count(self, sightings: Iterable[Sighting]) -> bool:
        """Adds one leak to the sums if it was asked for, and returns whether it was."""
        selection = self._selection
        if not (leak := leaks.merged(sightings, selection)):
            return False
        owner = leak.owner
        if not (selection.has_job(owner.job, owner.array) and selection.has_user(owner.user, owner.uid)):
            return False
        self._sums.add(leak)
        self._nodes.add(leak.node)
        return True

    def document(self) -> Document:
        for _, sightings in groupby(self._sightings, _leak_id):
            self._count(sightings)
        sums = self._sums.document()
        sums["total"].update({name: self._events[kind] for kind, name in COUNTED_EVENTS.items()})
        first, last = self._span or (None, None)
        times = {"since": self._selection.since, "until": self._selection.until, "first": first, "last": last}
        return {
            "version": VERSION,
            **{key: period.shown(time) for key, time in times.items()},
            "nodes": sorted(self._nodes),
            "untimed_leaks": self._untimed,
            "audit_modes": sorted(self._audits),
            **sums,
            "processes": self._story.processes(self._selection),
            **{key: sum(file[key] for file in self._files) for key in ("damaged_lines", "newer_lines")},
            "files": self._files,
        }


def _leak_id(seen: Sighting) -> tuple[str, str | None]:
    return seen.node, seen.leak
