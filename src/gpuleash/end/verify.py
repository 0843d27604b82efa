"""Verify: ask NVML whether the memory came back. Its answer is reported, and never kills or drains."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from gpuleash.node import proc
from gpuleash.node.claims import HELPER, Claims
from gpuleash.node.gpus import gpu_numbers
from gpuleash.node.nvml import Gpu, Nvml, Unavailable
from gpuleash.node.proc import Process

BEFORE_SECONDS = 1.5  # The longest that a signal waits for the first reading.
RELEASE_SECONDS = 10.0
POLL_SECONDS = 0.1
TOLERANCE_MIB = 512  # An idle GPU's figure is small, but not 0.
STUCK_SECONDS = 5.0  # A helper that has outlived its sweep by this much is stuck in the driver.


class Release(NamedTuple):
    gpu: int
    held_mib: int | None  # Before any signal.
    remaining_mib: int | None = None
    reclaimed_mib: int | None = None
    released: bool | None = None  # None: NVML cannot tell.
    dead_pids: Sequence[int] = ()  # Whom NVML blamed for what the leftovers held.
    problem: str = ""


def is_running(pid: int) -> bool:
    try:
        process = proc.process(pid)
    except PermissionError:
        return True
    return process is not None and not process.dead


def dead_pids(gpu: Gpu) -> list[int]:
    """NVML names whoever made a context, and never the forked children that keep it."""
    return [pid for pid, _ in gpu.blamed if not is_running(pid)]


def unexplained_mib(gpu: Gpu, leftovers: Collection[int] = ()) -> int | None:
    """Memory in use, less what NVML assigns to running processes other than the `leftovers`."""
    if gpu.used_mib is None or gpu.unified:
        return None
    theirs = sum(size or 0 for pid, size in gpu.blamed if pid not in leftovers and is_running(pid))
    return max(0, gpu.used_mib - theirs)


def may_pin(devices: Collection[str], gpu: int | None) -> bool:
    """nvidiactl or nvidia-uvm alone can pin memory, and does not say on which GPU."""
    numbers = gpu_numbers(set(devices))
    return gpu in numbers if numbers else any(name.startswith("nvidia") for name in devices)


class Verifier:
    """One NVML session, opened only when there is something to prove."""

    def __init__(self, claims: Claims, notice: Callable[[str], None]) -> None:
        self._claims, self._notice = claims, notice
        self._session: Nvml | None = None
        self._opened: float | None = None
        self._before: dict[int, Release] | None = None

    def open(self) -> None:
        if self._opened is not None:
            return
        self._opened = proc.now()
        for pid, claim in self._claims.living(HELPER).items():
            if not proc.is_alive(*claim.sweeper) and claim.time + STUCK_SECONDS < self._opened:
                return self._notice(f"NVML is not asked, because pid {pid} is still stuck in it")
        try:
            self._session = Nvml()
        except OSError as error:
            return self._notice(f"NVML is not asked: {error}")
        if helper := proc.stat(self._session.pid):
            self._claims.take((self._session.pid, helper.start), HELPER)

    def read(self, seconds: float) -> list[Gpu]:
        self.open()
        try:
            return self._session.read(seconds) if self._session else []
        except Unavailable as error:
            if not error.is_absent:
                self._notice(f"GPU memory is unknown: {error}")
            self.close()
            return []

    def note_before(self, holders: Sequence[Process]) -> None:
        """Call it before the first signal."""
        if self._before is not None or not holders:
            return
        self.open()
        self._before, pids = {}, {holder.pid for holder in holders}
        for gpu in self.read((self._opened or 0) + BEFORE_SECONDS - proc.now()):
            if gpu.minor is None:
                self._notice(f"NVML cannot read one GPU: {gpu.problem}")
            elif any(may_pin(holder.devices, gpu.minor) for holder in holders):
                problem = "its memory is the system's, so no figure proves a release" if gpu.unified else gpu.problem
                held = unexplained_mib(gpu, pids)
                self._before[gpu.minor] = Release(gpu.minor, held, dead_pids=dead_pids(gpu), problem=problem)

    def before(self) -> list[Release]:
        return list((self._before or {}).values())

    def after(self, left: Sequence[Process], seconds: float) -> list[Release]:
        """Wait for the memory of each GPU that nothing `left` still holds. It may come back all at once, and late."""
        releases, deadline = dict(self._before or {}), time.monotonic() + seconds
        waiting = {gpu for gpu, release in releases.items() if release.held_mib is not None}
        while waiting and (gpus := self.read(max(deadline - time.monotonic(), BEFORE_SECONDS))):
            for gpu in gpus:
                if gpu.minor in waiting:
                    release = releases[gpu.minor] = _compare(releases[gpu.minor], gpu, left)
                    if release.released is not False or any(may_pin(p.devices, gpu.minor) for p in left):
                        waiting.remove(gpu.minor)
            if not waiting or time.monotonic() > deadline:
                break
            time.sleep(POLL_SECONDS)
        return list(releases.values())

    def close(self) -> None:
        if self._session:
            self._session.close()
        self._session = None


def _compare(before: Release, gpu: Gpu, left: Sequence[Process]) -> Release:
    remaining = unexplained_mib(gpu, {process.pid for process in left})
    if remaining is None or before.held_mib is None:
        return before._replace(released=None, problem=gpu.problem)
    reclaimed = max(0, before.held_mib - remaining)
    return before._replace(remaining_mib=remaining, reclaimed_mib=reclaimed, released=remaining <= TOLERANCE_MIB)
