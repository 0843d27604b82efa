"""End: SIGTERM when a family is idle or its grace is up, then SIGKILL until nothing is left.

It knows nothing of Slurm. The sweep and `gpuleash run` each say what to end, again and again, through `find`.
"""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from gpuleash.end import signals
from gpuleash.end.progress import PATIENT_SECONDS, Progress
from gpuleash.node import proc
from gpuleash.node.claims import KILL, TERM, Claims

MOMENT_SECONDS = 1.0  # The least time from SIGTERM to SIGKILL.
POLL_SECONDS = 0.02
SLOW_POLL_SECONDS = 0.1
UNSETTLED_SECONDS = 3.0  # How long to keep looking for something that may have slipped past.
GPULESS_KILL_WAIT_SECONDS = 2.0


class Target(NamedTuple):
    pid: int
    start: int
    ppid: int
    grace_ends: float  # On the clock of `proc.now`.
    quiet: float = 0.0  # How long its family must be idle for SIGTERM. 0: at once, even while it works.
    family: Hashable = None
    urgent: bool = True  # What is not urgent waits for its job's urgent targets to go.
    job: int | None = None
    devices: frozenset[str] = frozenset()

    @property
    def key(self) -> tuple[int, int]:
        return self.pid, self.start


class Sight(NamedTuple):
    targets: Sequence[Target]
    settled: bool = True  # False if a process may have slipped past this look.
    kin: Mapping[Hashable, Sequence[int]] = {}  # By family, pids that are no targets, but whose progress counts.


class Ending:
    """`before` is told of targets that are about to get their first signal, and `after` of each batch sent."""

    def __init__(
        self,
        kill_wait: float,
        claims: Claims | None = None,
        before: Callable[[Sequence[Target]], None] = lambda targets: None,
        after: Callable[[signal.Signals, Sequence[Target]], None] = lambda number, targets: None,
    ) -> None:
        self._kill_wait = kill_wait
        self._claims = claims or Claims(shared=False)
        self._before, self._after = before, after
        self._progress = Progress()
        self._began = proc.now()
        self._closing: dict[Hashable, float] = {}
        self._urgent_until: dict[int | None, float] = {}
        self._killed: set[tuple[int, int]] = set()
        self.refused: set[tuple[int, int]] = set()  # What the kernel would not let us signal.

    def run(self, find: Callable[[], Sight], seconds: float) -> Sequence[Target]:
        """Return what is left once all are gone, or are past waiting for, or `seconds` have passed."""
        last_sighted = self._began
        while True:
            sight = find()
            now = proc.now()
            sent = self._signal_what_is_due(sight, now)
            if any(self._is_worth_waiting_for(target, now) for target in sight.targets):
                last_sighted = now
            elif sight.settled or sight.targets or now > last_sighted + UNSETTLED_SECONDS:
                return sight.targets
            if now > self._began + seconds:
                return sight.targets
            if not sent and (sight.settled or sight.targets):
                time.sleep(POLL_SECONDS if now < self._began + 2 * PATIENT_SECONDS else SLOW_POLL_SECONDS)

    def outlived_kill(self, target: Target, now: float) -> bool:
        claim = self._claims.get(target.key, KILL)
        wait = self._kill_wait if target.devices else min(self._kill_wait, GPULESS_KILL_WAIT_SECONDS)
        return claim is not None and now >= claim.time + max(wait, MOMENT_SECONDS)

    def _is_worth_waiting_for(self, target: Target, now: float) -> bool:
        return target.key not in self.refused and not self.outlived_kill(target, now)

    def _signal_what_is_due(self, sight: Sight, now: float) -> bool:
        families: dict[Hashable, list[Target]] = {}
        for target in sight.targets:
            families.setdefault(target.family, []).append(target)
            if target.urgent and not self._claims.get(target.key, KILL):
                self._urgent_until[target.job] = now
        terms, kills = [], []
        for family, members in families.items():
            idle: bool | None = None
            for target in members:
                closing, term = self._closing_time(target, now), self._claims.get(target.key, TERM)
                if now >= closing + MOMENT_SECONDS or (term and now >= max(closing, term.time + MOMENT_SECONDS)):
                    kills.append(target)
                elif term is None:
                    if idle is None and now < closing and target.quiet:
                        idle = self._is_idle(target, [*(t.pid for t in members), *sight.kin.get(family, ())], now)
                    if idle or now >= closing or not target.quiet:
                        terms.append(target)
        return self._send(terms, signal.SIGTERM) | self._send(kills, signal.SIGKILL)

    def _closing_time(self, target: Target, now: float) -> float:
        """It is kept per grace, not per process, or one that keeps changing its pid would never run out of time."""
        closing = self._closing.setdefault((target.job, target.urgent, target.grace_ends), max(target.grace_ends, now))
        if target.urgent or target.grace_ends <= self._began:
            return closing
        # A log filter or torch_shm_manager can only finish once the GPU holders have gone.
        afterwards = min(target.grace_ends - self._began, PATIENT_SECONDS)
        return max(closing, self._urgent_until.get(target.job, self._began) + afterwards)

    def _is_idle(self, target: Target, pids: list[int], now: float) -> bool:
        if not target.urgent and self._urgent_until.get(target.job) == now:
            return False
        self._progress.sample(target.family, pids, now)
        return self._progress.is_idle(target.family, target.quiet, now)

    def _send(self, targets: list[Target], number: signal.Signals) -> bool:
        targets = _supervisors_first([t for t in targets if t.key not in self._killed and t.key not in self.refused])
        if first_timers := [target for target in targets if not self._claims.get(target.key, TERM)]:
            self._before(first_timers)
        sent = []
        for target in targets:
            try:
                if number == signal.SIGKILL:
                    if signals.send(target.pid, target.start, number):
                        sent.append(target)
                # A second SIGTERM makes many programs abandon their checkpoint. A stopped one needs SIGCONT.
                elif self._claim(target, TERM) and signals.send(target.pid, target.start, number, signal.SIGCONT):
                    sent.append(target)
            except PermissionError:
                self.refused.add(target.key)
        for target in sent if number == signal.SIGKILL else ():
            self._killed.add(target.key)
            self._claim(target, TERM)
            self._claim(target, KILL)
        if sent:
            self._after(number, sent)
        return bool(sent)

    def _claim(self, target: Target, kind: str) -> bool:
        return self._claims.take(target.key, kind, target.job, target.devices)


def _supervisors_first(targets: list[Target]) -> list[Target]:
    """Parents before their children, and otherwise the newest first."""
    parents = {target.pid: target.ppid for target in targets}

    def depth(pid: int) -> int:
        steps = 0
        while parents[pid] in parents and steps < len(parents):
            pid, steps = parents[pid], steps + 1
        return steps

    return sorted(targets, key=lambda target: (depth(target.pid), -target.start, -target.pid))
