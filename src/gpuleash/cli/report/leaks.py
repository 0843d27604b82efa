"""From events to leaks. One leak may have many events, in any files and in any order."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from gpuleash.cli.report import fields
from gpuleash.cli.report.selection import Selection
from gpuleash.report.log import Event

WOULD_END = "would_end"
OUTCOMES = {"ended": "ended", "finished": "finished", "left": "left", "would-end": WOULD_END}


class Owner(NamedTuple):
    uid: int
    user: str | None
    job: int | None
    array: str | None
    name: str
    program: str | None


class Result(NamedTuple):
    """What one sweep did with some of a leak's processes."""

    time: datetime
    outcome: str
    processes: int
    mib: dict[int, int]  # By GPU: what came back, or in an audit what was held.


class Sighting(NamedTuple):
    """A `leak` or `followed` event."""

    time: datetime
    leak: str | None  # Older releases gave leaks no id.
    owner: Owner
    gpus: list[int]
    pinned_seconds: float
    result: Result | None


def sighting(event: Event, time: datetime) -> Sighting:
    result = None
    if event["event"] == "leak":
        outcome = OUTCOMES[event["outcome"]]
        mib = fields.by_gpu(event["held_mib" if outcome == WOULD_END else "reclaimed_mib"])
        result = Result(time, outcome, fields.count(event["processes"]), mib)
    owner = Owner(
        uid=fields.count(event["uid"]),
        user=fields.optional(event["user"], str),
        job=None if event["job"] is None else fields.count(event["job"]),
        array=fields.optional(event.get("array"), str),
        name=fields.typed(event["name"], str),
        program=fields.optional(event.get("program"), str),
    )
    leak = fields.optional(event.get("leak"), str) if result else fields.typed(event["leak"], str)
    pinned = 0.0 if leak is None else fields.seconds(event["pinned_seconds"])
    return Sighting(time, leak, owner, fields.counts(event["gpus"]), pinned, result)


class Totals(NamedTuple):
    processes: Counter[str]  # By outcome.
    reclaimed_mib: dict[int, int]
    would_reclaim_mib: dict[int, int]
    pinned_seconds: float


@dataclass
class Leak:
    node: str
    owner: Owner
    gpus: set[int] = field(default_factory=set)
    _named_by: tuple[float, float] = (math.inf, math.inf)
    _pinned_from: float = math.inf
    _pinned_seconds: float = 0.0
    _results: list[Result] = field(default_factory=list)

    def add(self, seen: Sighting, selection: Selection) -> None:
        """Events outside the period still say when the leak pinned its GPUs."""
        # The first event that holds a GPU names the leak, and the others fill its gaps.
        rank = (not (seen.gpus or seen.pinned_seconds), seen.time.timestamp())
        first, other = (seen.owner, self.owner) if rank < self._named_by else (self.owner, seen.owner)
        self.owner = first._replace(
            user=first.user or other.user, array=first.array or other.array, program=first.program or other.program
        )
        self._named_by = min(self._named_by, rank)
        self.gpus.update(seen.gpus, seen.result.mib if seen.result else ())
        if (
            seen.pinned_seconds
        ):  # An event can come long after the GPU was let go, so the earliest start is the true one.
            self._pinned_from = min(self._pinned_from, seen.time.timestamp() - seen.pinned_seconds)
            self._pinned_seconds = max(self._pinned_seconds, seen.pinned_seconds)
        if seen.result and selection.has_time(seen.time):
            self._results.append(seen.result)

    def totals(self, selection: Selection) -> Totals | None:
        """None if no part of it is in the period."""
        pinned = selection.overlap(self._pinned_from, self._pinned_seconds) if self._pinned_seconds else 0.0
        if not (pinned or self._results):
            return None
        processes: Counter[str] = Counter()
        reclaimed: Counter[int] = Counter()
        held: dict[int, int] = {}
        for result in sorted(self._results, key=lambda result: (result.time, result.outcome != WOULD_END)):
            processes[result.outcome] += result.processes
            if result.outcome == WOULD_END:
                held |= {gpu: max(mib, held.get(gpu, 0)) for gpu, mib in result.mib.items()}
                continue
            # What an audit had left running is no longer what enforce would end.
            processes[WOULD_END] = max(0, processes[WOULD_END] - result.processes)
            held = {gpu: max(0, mib - result.mib.get(gpu, 0)) for gpu, mib in held.items() if processes[WOULD_END]}
            reclaimed.update(result.mib)
        return Totals(processes, reclaimed, held, pinned)
