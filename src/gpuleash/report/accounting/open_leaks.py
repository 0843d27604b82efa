"""What a sweep needs to count a leak that another began: the leak's record under /run, and the end of the log.

No write can be one step with the log's, so the log itself says what has been counted.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Collection, Mapping
from typing import Any

from gpuleash.model import END, Key, Note
from gpuleash.node import proc, records
from gpuleash.report.log import Log
from gpuleash.report.words import ENDED, FINISHED

FACTS = ("reason", "job", "array", "step", "uid", "user", "name", "program", "mode")  # As in a verdict's event.

Leak = dict[str, Any]  # docs/architecture.md lists its fields.


def begin(facts: Mapping[str, object], since: float, now: float) -> Leak:
    return {"leak": os.urandom(6).hex(), **facts, "since": since, "pinned_until": since, "logged": now}


def owners() -> set[int]:
    return {int(name, 16) for name in records.names("leaks")}


def outcomes(jobs: Collection[int | None], log: Log) -> dict[Key, str]:
    """What the log says has become of the jobs' processes that have gone."""
    found: dict[Key, str] = {}
    for event in (event for job in jobs for event in log.recall(job, "leak")):
        with contextlib.suppress(KeyError, TypeError, ValueError):
            if event["outcome"] in (ENDED, FINISHED):
                found.update(((pid, start), event["outcome"]) for pid, start in event["members"])
    return found


def receive(owner: int, gone: Mapping[Key, Note], log: Log) -> Leak | None:
    """With no record, the verdict on one of the owner's processes that have `gone` describes the leak."""
    if leak := _read(owner):
        return leak
    verdicts = (event for job in {note.job for note in gone.values()} for event in log.recall(job, "verdict"))
    for event in sorted(verdicts, key=lambda event: not event.get("devices")):
        with contextlib.suppress(KeyError, TypeError):
            if event["action"] == END:
                return begin({key: event[key] for key in FACTS}, gone[event["pid"], event["start"]].time, proc.now())
    return None


def write(owner: int, leak: Leak) -> None:
    try:
        records.write_fields(_path(owner), space=proc.space(), facts=json.dumps(leak))
    except OSError:
        if not os.path.lexists(_path(owner)):  # Even an empty record has the next sweep look at the history.
            records.touch(_path(owner))


def remove(owner: int) -> None:
    records.remove(_path(owner))


def _read(owner: int) -> Leak | None:
    with contextlib.suppress(OSError, records.BadRecord, KeyError, ValueError):
        fields = records.read_fields(_path(owner))
        return dict(json.loads(fields["facts"])) if fields["space"] == proc.space() else None
    return None


def _path(owner: int) -> str:
    return f"{records.ROOT}/leaks/{owner:x}"
