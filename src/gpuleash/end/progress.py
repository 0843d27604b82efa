"""Let it finish: tell a leftover that is still working from one that only sits there."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from gpuleash.node import proc

QUIET_SECONDS = 0.22  # For a GPU holder that has done nothing since it was found.
PATIENT_SECONDS = 5.0  # After a catchable signal, and for what holds no GPU.


class Progress:
    """Judges whole families: an idle worker or wrapper must not be ended under a trainer that is saving."""

    def __init__(self) -> None:
        self._cpu: dict[Hashable, dict[int, int | None]] = {}
        self._first: dict[Hashable, float] = {}
        self._active: dict[Hashable, float] = {}

    def sample(self, family: Hashable, pids: Iterable[int], now: float) -> None:
        cpu = {pid: proc.cpu_used(pid) for pid in pids}
        self._first.setdefault(family, now)
        if cpu != self._cpu.get(family):  # A birth or an exit is progress too.
            self._cpu[family], self._active[family] = cpu, now

    def is_idle(self, family: Hashable, quiet: float, now: float) -> bool:
        """The longer a family has been seen to work, the longer a pause it is allowed."""
        worked = self._active[family] - self._first[family]
        if now - self._active[family] < max(quiet, min(2 * worked, PATIENT_SECONDS)):
            return False
        if any(map(proc.is_busy, self._cpu[family])):
            self._active[family] = now
            return False
        return True
