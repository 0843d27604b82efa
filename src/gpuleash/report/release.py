"""Ask NVML whether the memory came back. Its answer is reported, and never kills or drains."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuleash.model import Process
from gpuleash.node.meter import FIRST_SECONDS, Meter, dead_pids, may_pin, unexplained_mib
from gpuleash.node.nvml import Gpu
from gpuleash.node.tab import Tab

RELEASE_SECONDS = 10.0
POLL_SECONDS = 0.1
TOLERANCE_MIB = 512  # What may stay in use on a GPU that counts as released.


class Release(NamedTuple):
    gpu: int
    held_mib: int | None  # Before any signal.
    remaining_mib: int | None = None
    reclaimed_mib: int | None = None
    released: bool | None = None  # None: NVML cannot tell.
    dead_pids: Sequence[int] = ()  # Whom NVML blamed for what the leftovers held.
    problem: str = ""


class _Share(NamedTuple):
    """What one leak may hold of a GPU: all that NVML lists under its pids, and all that no pid explains."""

    release: Release
    pids: frozenset[int]
    unexplained_mib: int
    as_of: float


class Verifier:
    def __init__(self, meter: Meter, tab: Tab, notice: Callable[[str], None]) -> None:
        self._meter, self._tab, self._notice = meter, tab, notice
        self._shares: dict[int, dict[int, _Share]] = {}  # By owner and GPU.
        self._stuck: set[int] = set()  # GPUs that have been waited for in vain.

    def note_before(self, owner: int, holders: Sequence[Process]) -> None:
        """Call it before the first signal."""
        shares, pids = self._shares.setdefault(owner, {}), frozenset(holder.pid for holder in holders)
        for gpu in self._meter.latest:
            if gpu.minor is None:
                self._notice(f"NVML cannot read one GPU: {gpu.problem}")
            elif gpu.minor not in shares and any(may_pin(holder.devices, gpu.minor) for holder in holders):
                loose = unexplained_mib(gpu)
                held = None if loose is None else _listed_mib(gpu, pids) + loose
                problem = "its memory is the system's, so no figure proves a release" if gpu.unified else gpu.problem
                problem = problem or "NVML gives no sizes for its processes" * (held is None)
                release = Release(gpu.minor, held, dead_pids=dead_pids(gpu), problem=problem)
                shares[gpu.minor] = _Share(release, pids, loose or 0, self._meter.as_of)

    def releases(
        self, owner: int, seconds: float | None, is_alone: Callable[[int], bool] = lambda gpu: True
    ) -> list[Release]:
        """Wait for the owner's memory, which may come back all at once, and late. With no `seconds`, only say it.

        Unless the leak was alone on a GPU, what stays in use may be another's, and is not waited for.
        """
        shares = self._shares.pop(owner, {})
        releases, deadline = {gpu: share.release for gpu, share in shares.items()}, time.monotonic() + (seconds or 0)
        waiting = {gpu for gpu, release in releases.items() if release.held_mib is not None and seconds is not None}
        while waiting and (gpus := self._meter.read(max(deadline - time.monotonic(), FIRST_SECONDS))):
            for gpu in gpus:
                if gpu.minor in waiting:
                    releases[gpu.minor] = _compare(shares[gpu.minor], gpu, is_alone(gpu.minor))
            waiting = {gpu for gpu in waiting - self._stuck if releases[gpu].released is False}
            if not waiting or time.monotonic() > deadline:
                break
            time.sleep(POLL_SECONDS)
        self._stuck |= waiting
        return [self._own_part(release, shares[gpu]) for gpu, release in releases.items()]

    def _own_part(self, release: Release, share: _Share) -> Release:
        """Less what other leaks on the GPU have counted meanwhile."""
        if release.held_mib is None:
            return release
        remaining = release.remaining_mib
        name = f"{'held' if remaining is None else 'freed'}.{release.gpu}"
        held = release.held_mib - self._tab.count_down(name, share.unexplained_mib, share.as_of, remaining or 0)
        return release._replace(held_mib=held, reclaimed_mib=None if remaining is None else max(0, held - remaining))


def _listed_mib(gpu: Gpu, pids: frozenset[int]) -> int:
    return sum(size or 0 for pid, size in gpu.blamed if pid in pids)


def _compare(share: _Share, gpu: Gpu, alone: bool) -> Release:
    if (loose := unexplained_mib(gpu)) is None:
        return share.release._replace(problem=gpu.problem)
    own = _listed_mib(gpu, share.pids)
    remaining = own + max(0, loose - _listed_mib(gpu, share.pids & set(dead_pids(gpu))))
    released = remaining <= TOLERANCE_MIB or (False if alone or own else None)
    return share.release._replace(remaining_mib=remaining, released=released)
