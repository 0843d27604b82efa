"""The record of a leak that is being counted, from which another sweep can go on under the same id.

A sweep that is killed just after it has logged a leak leaves the record, and the next logs the leak again.
`gpuleash report` drops such repeats.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from typing import Any

from gpuleash.node import proc, records

FACTS = ("reason", "job", "array", "step", "uid", "user", "name", "program", "mode")  # As in a verdict's event.

Leak = dict[str, Any]  # node/RECORDS.md lists its fields.


def begin(facts: Mapping[str, object], since: float, now: float) -> Leak:
    return {"leak": os.urandom(6).hex(), **facts, "since": since, "pinned_until": since, "logged": now}


def owners() -> set[int]:
    return {int(name, 16) for name in records.names("leaks")}


def write(owner: int, leak: Leak) -> None:
    with contextlib.suppress(OSError):  # The sweep says that /run is full.
        records.write_fields(_path(owner), space=proc.space(), facts=json.dumps(leak))


def remove(owner: int) -> None:
    records.remove(_path(owner))


def read(owner: int) -> Leak | None:
    with contextlib.suppress(OSError, records.BadRecord, KeyError, ValueError):
        fields = records.read_fields(_path(owner))
        return dict(json.loads(fields["facts"])) if fields["space"] == proc.space() else None
    return None


def _path(owner: int) -> str:
    return f"{records.ROOT}/leaks/{owner:x}"
