"""From events to leaks. One leak may have many events, in any files and in any order."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from gpuleash.cli.report import fields
from gpuleash.cli.report.selection import Selection
from gpuleash.report.log import Event

DEAD_RANK = "dead-rank"
WOULD_END = "would_end"  # By Mode=enforce alone.
RANK_WOULD_END = "rank_would_end"  # By Mode=enforce only if ReapAt=rank is set too.
OUTCOMES = {"ended": "ended", "finished": "finished", "left": "left", "would-end": WOULD_END}
RECLAIMED_MIB = "reclaimed_mib"
HELD_MIB = {WOULD_END: "would_reclaim_mib", RANK_WOULD_END: "rank_would_reclaim_mib"}


class Owner(NamedTuple):
    uid: int
    user: str | None
    job: int | None
    array: str | None
    name: str
    program: str | None
    script: str | None
    reason: str | None


class Result(NamedTuple):
    """What became of some of a leak's processes."""

    outcome: str
    processes: int
    mib: dict[int, int]  # By GPU: what came back, or in an audit what was held.
    members: frozenset[tuple[int, ...]]  # Each one's pid and start time. It is empty unless the event names them all.
    ahead: bool = False  # Logged before the signal, so with no word on memory.


class Sighting(NamedTuple):
    """A `leak` or `followed` event. Its times are Unix seconds."""

    node: str
    leak: str | None  # The first release gave leaks no id.
    time: float
    owner: Owner
    gpus: list[int]
    on_nvidia: bool
    pinned_seconds: float
    pinned_span: tuple[float, float] | None  # Older releases logged only its length.
    worked: bool | None
    result: Result | None


class Leak(NamedTuple):
    """The part of a leak that is in the period."""

    node: str
    owner: Owner
    last_seen: float
    gpus: list[int]
    on_nvidia: bool
    pinned_from: float
    pinned_until: float
    worked: bool | None  # None: it was not watched.
    processes: dict[str, int]  # By outcome.
    mib: dict[str, dict[int, int]]  # By the report's name for the figure, and by GPU.

    @property
    def program(self) -> str:
        return self.owner.program or self.owner.name

    @property
    def script(self) -> str:
        return self.owner.script or self.program

    def on_gpu(self, gpu: int) -> Leak:
        mib = {figure: {gpu: sizes[gpu]} for figure, sizes in self.mib.items() if gpu in sizes}
        return self._replace(gpus=[gpu], mib=mib)


def sighting(event: Event, node: str, time: float) -> Sighting:
    owner = Owner(
        uid=fields.count(event["uid"]),
        user=fields.optional(event["user"], str),
        job=None if event["job"] is None else fields.count(event["job"]),
        array=fields.optional(event.get("array"), str),
        name=fields.typed(event["name"], str),
        program=fields.optional(event.get("program"), str),
        script=fields.optional(event.get("script"), str),
        reason=fields.optional(event.get("reason"), str),
    )
    gpus, devices = fields.counts(event["gpus"]), fields.typed(event.get("devices", []), list)
    result = _result(event, gpus) if event["event"] == "leak" else None
    leak = fields.optional(event.get("leak"), str) if result else fields.typed(event["leak"], str)
    return Sighting(
        node=node,
        leak=leak,
        time=time,
        owner=owner,
        gpus=gpus,
        on_nvidia=any(fields.typed(device, str).startswith("nvidia") for device in devices),
        pinned_seconds=0.0 if leak is None else fields.seconds(event["pinned_seconds"]),
        pinned_span=_span(event),
        worked=fields.answer(event.get("worked")),
        result=result,
    )


def _result(event: Event, gpus: list[int]) -> Result:
    outcome, processes = OUTCOMES[event["outcome"]], fields.count(event["processes"])
    named = frozenset(tuple(fields.counts(each)) for each in fields.typed(event.get("members", []), list))
    members = named if len(named) == processes else frozenset()
    if outcome != WOULD_END:
        return Result(outcome, processes, fields.by_gpu(event["reclaimed_mib"]), members, event.get("ahead") is True)
    # A release that logs no `reap_at` logs a dead rank only where ReapAt=rank is in force.
    if event.get("reason") == DEAD_RANK and event.get("reap_at", "rank") not in ("rank", "parent"):
        outcome = RANK_WOULD_END
    # For a holder of only nvidiactl, older releases logged what other leaks held on every GPU.
    held = {gpu: mib for gpu, mib in fields.by_gpu(event["held_mib"]).items() if gpu in gpus}
    return Result(outcome, processes, held, members)


def _span(event: Event) -> tuple[float, float] | None:
    if event.get("pinned_from") is None:
        return None
    start, end = fields.seconds(event["pinned_from"]), fields.seconds(event["pinned_until"])
    if end < start:
        raise ValueError(end)
    return start, end


def merged(sightings: Iterable[Sighting], selection: Selection) -> Leak | None:
    """The leak that these events are about, or None if no part of it is in the period. They come oldest first."""
    owner: Owner | None = None
    gpus: set[int] = set()
    answers: set[bool | None] = set()
    on_nvidia, pinned, outcomes = False, _Pinned(), _Outcomes()
    for seen in sightings:
        # The first event that holds a GPU names the leak, and the others fill its gaps.
        if owner is None:
            owner = seen.owner
        elif (seen.gpus or seen.pinned_seconds) and not (gpus or pinned.longest):
            owner = _filled(seen.owner, owner)
        else:
            owner = _filled(owner, seen.owner)
        gpus.update(seen.gpus)
        answers.add(seen.worked)
        on_nvidia |= seen.on_nvidia
        pinned.add(seen)  # An event outside the period still says when the leak pinned its GPUs.
        if seen.result and selection.has_time(seen.time):
            outcomes.add(seen.result)
    start, end = selection.clipped(*pinned.span())
    if owner is None or not (start < end or outcomes.processes):
        return None
    worked = max((answer for answer in answers if answer is not None), default=None)
    return Leak(
        seen.node, owner, seen.time, sorted(gpus), on_nvidia, start, end, worked, outcomes.processes, outcomes.mib
    )


def _filled(owner: Owner, other: Owner) -> Owner:
    return owner._replace(
        user=owner.user or other.user,
        array=owner.array or other.array,
        program=owner.program or other.program,
        script=owner.script or other.script,
        reason=DEAD_RANK if other.reason == DEAD_RANK else owner.reason or other.reason,
    )


class _Pinned:
    """When a leak pinned memory."""

    def __init__(self) -> None:
        self._start, self._end = math.inf, 0.0
        self.longest = 0.0

    def add(self, seen: Sighting) -> None:
        self.longest = max(self.longest, seen.pinned_seconds)
        if seen.pinned_span is None:
            # An event can come long after the GPU was let go, so the earliest start is the nearest to the truth.
            self._start = min(self._start, seen.time - seen.pinned_seconds)
        elif seen.pinned_seconds:
            self._start = min(self._start, seen.pinned_span[0])
            self._end = max(self._end, seen.pinned_span[1])

    def span(self) -> tuple[float, float]:
        return (self._start, max(self._end, self._start + self.longest)) if self.longest else (0.0, 0.0)


class _Outcomes:
    """What became of a leak's processes, and of the memory that they held."""

    def __init__(self) -> None:
        self.processes: dict[str, int] = {}
        self.mib: dict[str, dict[int, int]] = {}
        self._counted: set[tuple[int, ...]] = set()
        self._measured: set[tuple[int, ...]] = set()  # Those whose memory has been counted too.

    def add(self, result: Result) -> None:
        if result.outcome in ("ended", "finished"):  # A clean-up that took over from a killed one may log them again.
            mib = {} if result.members & self._measured else result.mib
            result = result._replace(processes=result.processes - len(result.members & self._counted), mib=mib)
            self._counted |= result.members
            if not result.ahead:
                self._measured |= result.members
        self.processes[result.outcome] = self.processes.get(result.outcome, 0) + result.processes
        if result.outcome in HELD_MIB:
            held = self.mib.setdefault(HELD_MIB[result.outcome], {})
            held.update({gpu: max(mib, held.get(gpu, 0)) for gpu, mib in result.mib.items()})
            return
        reclaimed = self.mib.setdefault(RECLAIMED_MIB, {})
        reclaimed.update({gpu: mib + reclaimed.get(gpu, 0) for gpu, mib in result.mib.items()})
        # What an audit had left running, and has now been dealt with, is no longer what enforcing would end.
        for outcome in HELD_MIB.keys() & self.processes.keys():
            self.processes[outcome] = max(0, self.processes[outcome] - result.processes)
            held = self.mib[HELD_MIB[outcome]] if self.processes[outcome] else {}
            self.mib[HELD_MIB[outcome]] = {gpu: max(0, mib - result.mib.get(gpu, 0)) for gpu, mib in held.items()}
