"""Ask NVML whether the memory came back. Its answer is reported, and never kills or drains."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from gpuleash.model import gpu_numbers
from gpuleash.node import proc
from gpuleash.node.gpu_memory import Readings, dead_pids, mib_beside_the_living
from gpuleash.node.nvml import Gpu

RELEASE_SECONDS = 10.0
TOLERANCE_MIB = 512  # What may stay in use on a GPU that counts as released.


class Release(NamedTuple):
    gpu: int
    held_mib: int | None  # Before any signal.
    remaining_mib: int | None = None
    reclaimed_mib: int | None = None
    released: bool | None = None  # None: NVML cannot tell.
    dead_pids: Sequence[int] = ()  # Whom NVML listed for what the leftovers held.
    problem: str = ""


class _Share(NamedTuple):
    """What one leak may hold of a GPU: all that NVML lists under its pids, and all that no pid explains."""

    release: Release
    pids: frozenset[int]


class Verifier:
    """It goes by NVML's latest reading, and never waits for another."""

    def __init__(self, nvml: Readings, notice: Callable[[str], None]) -> None:
        self._nvml, self._notice = nvml, notice
        self._shares: dict[int, dict[int, _Share]] = {}  # By owner and GPU.
        self._stuck: set[int] = set()  # GPUs that have been waited for in vain.

    def note_before(self, owner: int, pins: Mapping[int, Collection[str]]) -> None:
        """Call it before the first signal, with the devices that each pid pins."""
        shares = self._shares.setdefault(owner, {})
        pinned = set(gpu_numbers(name for names in pins.values() for name in names))
        for gpu in self._nvml.latest if pins else ():
            if gpu.minor is None:
                self._notice(f"NVML cannot read one GPU: {gpu.problem}")
            elif gpu.minor in pinned and gpu.minor not in shares:
                shares[gpu.minor] = _share_of(gpu, gpu.minor, frozenset(pins))

    def is_waiting(self, owner: int, gone_at: float, seconds: float, is_alone: Callable[[int], bool]) -> bool:
        """Returns whether the memory of an owner whose holders have gone may yet come back.

        It can do so all at once, and late.

        Unless the leak was alone on a GPU, what stays in use may be another's, and is not waited for.
        """
        measured = {gpu for gpu, share in self._shares.get(owner, {}).items() if share.release.held_mib is not None}
        if not measured:
            return False
        self._nvml.poll(at_once=True)
        if not self._nvml.latest:
            return False
        if self._nvml.as_of >= gone_at:
            measured = {
                each.gpu for each in self._compared(owner, gone_at, is_alone) if each.released is False
            } - self._stuck
        if proc.now() < gone_at + seconds:
            return bool(measured)
        if self._nvml.as_of < gone_at:
            self._notice("GPU memory is unknown: NVML did not answer in time")
        self._stuck |= measured
        return False

    def releases(
        self, owner: int, gone_at: float | None, is_alone: Callable[[int], bool] = lambda gpu: True
    ) -> list[Release]:
        """For each GPU, what the owner held and, if its holders have gone, what has come back."""
        shares = self._shares.get(owner, {})
        found = (
            [each.release for each in shares.values()] if gone_at is None else self._compared(owner, gone_at, is_alone)
        )
        self._shares.pop(owner, None)
        return found

    def _compared(self, owner: int, gone_at: float, is_alone: Callable[[int], bool]) -> list[Release]:
        latest, found = {gpu.minor: gpu for gpu in self._nvml.latest}, []
        for minor, share in self._shares.get(owner, {}).items():
            is_comparable = minor in latest and share.release.held_mib is not None and self._nvml.as_of >= gone_at
            found.append(_compare(share, latest[minor], is_alone(minor)) if is_comparable else share.release)
        return found


def _share_of(gpu: Gpu, minor: int, pids: frozenset[int]) -> _Share:
    dead = dead_pids(gpu)
    loose = mib_beside_the_living(gpu, dead)
    held = None if loose is None else _listed_mib(gpu, pids.difference(dead)) + loose
    problem = "its memory is the system's, so no figure proves a release" if gpu.unified else gpu.problem
    if held is None and not problem:
        problem = "NVML gives no sizes for its processes"
    return _Share(Release(minor, held, dead_pids=dead, problem=problem), pids)


def _listed_mib(gpu: Gpu, pids: frozenset[int]) -> int:
    return sum(size or 0 for pid, size in gpu.blamed if pid in pids)


def _compare(share: _Share, gpu: Gpu, alone: bool) -> Release:
    dead = frozenset(dead_pids(gpu))
    if (loose := mib_beside_the_living(gpu, dead)) is None:
        return share.release._replace(problem=gpu.problem)
    own = _listed_mib(gpu, share.pids)
    # If all that the leak held was under its own pids, a neighbour that has died since has none of it.
    accounted_for = dead & share.pids if share.release.dead_pids else dead
    remaining = own + max(0, loose - _listed_mib(gpu, accounted_for))
    released = remaining <= TOLERANCE_MIB or (False if alone or own else None)
    reclaimed = max(0, (share.release.held_mib or 0) - remaining)
    return share.release._replace(remaining_mib=remaining, reclaimed_mib=reclaimed, released=released)
