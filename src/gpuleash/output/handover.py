"""What a sweep needs to count a leak that another began: the leak's record under /run, and the end of the log.

No write can be one step with the log's, so the log itself says what has been counted.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpuleash.model import Claim, Key
from gpuleash.node import proc, state
from gpuleash.output.log import Journal
from gpuleash.output.words import ENDED, FINISHED

FACTS = ("reason", "job", "array", "step", "uid", "user", "name", "program", "mode")  # As in a verdict's event.

Leak = dict[str, Any]  # FACTS, its id as `leak`, and the times `since`, `pinned_until` and `logged`.


class Handover(NamedTuple):
    leak: Leak | None
    counted: set[Key]


def begin(facts: Mapping[str, object], since: float, now: float) -> Leak:
    return {"leak": os.urandom(6).hex(), **facts, "since": since, "pinned_until": since, "logged": now}


def owners() -> set[int]:
    return {int(name, 16) for name in state.names("leaks")}


def receive(owner: int, gone: Mapping[Key, Claim], journal: Journal) -> Handover:
    """`gone` are the owner's processes that have ended, and whose claims say that they are yet to be counted."""
    leak, counted = _read(owner), set[Key]()
    events = [event for job in {claim.job for claim in gone.values()} for event in journal.recall(job)]
    for event in sorted(events, key=lambda event: not event.get("devices")):
        with contextlib.suppress(KeyError, TypeError, ValueError):
            if event["event"] == "leak" and event["outcome"] in (ENDED, FINISHED):
                counted.update((pid, start) for pid, start in event["members"])
            elif not leak and event["event"] == "verdict" and event["action"] == "end":
                leak = begin({key: event[key] for key in FACTS}, gone[event["pid"], event["start"]].time, proc.now())
    return Handover(leak, counted & gone.keys())


def write(owner: int, leak: Leak) -> None:
    try:
        state.write_fields(_path(owner), space=proc.space(), facts=json.dumps(leak))
    except OSError:
        if not os.path.lexists(_path(owner)):  # Even an empty record has the next sweep look at the claims.
            state.touch(_path(owner))


def remove(owner: int) -> None:
    state.remove(_path(owner))


def _read(owner: int) -> Leak | None:
    with contextlib.suppress(OSError, state.BadRecord, KeyError, ValueError):
        fields = state.read_fields(_path(owner))
        return dict(json.loads(fields["facts"])) if fields["space"] == proc.space() else None
    return None


def _path(owner: int) -> str:
    return f"{state.ROOT}/leaks/{owner:x}"
