"""Ask NVML whether the memory came back. Its answer is reported, and never kills or drains."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuleash.model import Process
from gpuleash.node.claims import Claims
from gpuleash.node.meter import FIRST_SECONDS, Meter, dead_pids, may_pin, unexplained_mib
from gpuleash.node.nvml import Gpu

RELEASE_SECONDS = 10.0
COMPANY_SECONDS = 2.0
POLL_SECONDS = 0.1
TOLERANCE_MIB = 512  # What may stay in use on a GPU that counts as released.
GPU_LOCKS = 1 << 45  # Above every owner's that is not a step, and below every step's.


class Release(NamedTuple):
    gpu: int
    held_mib: int | None  # Before any signal.
    remaining_mib: int | None = None
    reclaimed_mib: int | None = None
    released: bool | None = None  # None: NVML cannot tell.
    dead_pids: Sequence[int] = ()  # Whom NVML blamed for what the leftovers held.
    problem: str = ""


class _Share(NamedTuple):
    """One leak's part of a GPU: what NVML lists under its pids and, for one leak at a time, what no pid explains."""

    release: Release
    pids: frozenset[int]
    has_the_rest: bool


class Verifier:
    def __init__(self, meter: Meter, claims: Claims, notice: Callable[[str], None]) -> None:
        self._meter, self._claims, self._notice = meter, claims, notice
        self._shares: dict[int, dict[int, _Share]] = {}  # By owner and GPU.

    def note_before(self, owner: int, holders: Sequence[Process]) -> None:
        """Call it before the first signal."""
        shares, pids = self._shares.setdefault(owner, {}), frozenset(holder.pid for holder in holders)
        for gpu in self._meter.latest:
            if gpu.minor is None:
                self._notice(f"NVML cannot read one GPU: {gpu.problem}")
            elif gpu.minor not in shares and any(may_pin(holder.devices, gpu.minor) for holder in holders):
                lock = GPU_LOCKS + gpu.minor
                loose = unexplained_mib(gpu)
                mine = loose is not None and lock not in self._claims.owned and self._claims.own(lock)
                held = None if loose is None else _listed_mib(gpu, pids) + loose * mine
                problem = "its memory is the system's, so no figure proves a release" if gpu.unified else gpu.problem
                problem = problem or "NVML gives no sizes for its processes" * (held is None)
                release = Release(gpu.minor, held, dead_pids=dead_pids(gpu), problem=problem)
                shares[gpu.minor] = _Share(release, pids, mine)

    def releases(
        self, owner: int, seconds: float | None, alone: bool = True, in_company: bool = False
    ) -> list[Release]:
        """Wait for the owner's memory, which may come back all at once, and late. With no `seconds`, only say it.

        Unless the leak was `alone`, what stays in use may be another's: in a container, NVML lists the host's pids.
        `in_company` of other leaks that are being ended, this one counts for them all, so it gives them a moment.
        """
        shares = self._shares.pop(owner, {})
        releases, deadline = {gpu: share.release for gpu, share in shares.items()}, time.monotonic() + (seconds or 0)
        company_gone = time.monotonic() + COMPANY_SECONDS * in_company
        waiting = {gpu for gpu, release in releases.items() if release.held_mib is not None and seconds is not None}
        while waiting and (gpus := self._meter.read(max(deadline - time.monotonic(), FIRST_SECONDS))):
            for gpu in gpus:
                if gpu.minor in waiting:
                    releases[gpu.minor] = _compare(shares[gpu.minor], gpu, alone)
            unfinished = (False, None) if time.monotonic() < company_gone else (False,)
            waiting = {gpu for gpu in waiting if releases[gpu].released in unfinished}
            if not waiting or time.monotonic() > deadline:
                break
            time.sleep(POLL_SECONDS)
        for minor in (minor for minor, share in shares.items() if share.has_the_rest):
            self._claims.disown(GPU_LOCKS + minor)
        return list(releases.values())


def _listed_mib(gpu: Gpu, pids: frozenset[int]) -> int:
    return sum(size or 0 for pid, size in gpu.blamed if pid in pids)


def _compare(share: _Share, gpu: Gpu, alone: bool) -> Release:
    before, loose = share.release, unexplained_mib(gpu)
    if loose is None or before.held_mib is None:
        return before._replace(problem=gpu.problem)
    own = _listed_mib(gpu, share.pids)
    others = max(0, loose - _listed_mib(gpu, share.pids & set(dead_pids(gpu))))
    remaining = own + others * share.has_the_rest
    released = remaining <= TOLERANCE_MIB or (False if alone or own else None)
    reclaimed = max(0, before.held_mib - remaining)
    return before._replace(remaining_mib=remaining, reclaimed_mib=reclaimed, released=released)
