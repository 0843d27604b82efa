"""A cheap, constant look at an adopter's children, which says when an orphan with a GPU is worth a sweep."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from gpuleash.node import proc
from gpuleash.node.gpus import Devices

POLL_SECONDS = 0.1
MOST_CPU_SHARE = 0.003  # Beside thousands of orphans, it looks less often,
LONGEST_PAUSE = 1.0  # but at least this often for new ones.
FIRST_AGAIN_SECONDS, LONGEST_AGAIN_SECONDS = 1.0, 30.0  # A holder may yet pin memory, or become a dead end.


class Lookout:
    """`is_ours` says of each new child of `adopter` whether to watch it. `globs` are the setting Devices."""

    def __init__(self, adopter: int, is_ours: Callable[[int], bool], globs: tuple[str, ...] = ()) -> None:
        self._adopter, self._is_ours, self._devices = adopter, is_ours, Devices(globs)
        self._known, self._orphans, self._holders = set[int](), set[int](), set[int]()
        self._listed = b""
        self._look_again_at, self._sweep_again_at, self._again_seconds = 0.0, 0.0, FIRST_AGAIN_SECONDS
        self.pause = POLL_SECONDS  # Until the next call.

    def is_time_to_sweep(self) -> bool:
        """Returns True when an orphan's tree has a new holder, and ever more seldom for as long as it has any."""
        began = time.process_time()
        new = self._new_orphans()
        self.pause = min(max(POLL_SECONDS, (time.process_time() - began) / MOST_CPU_SHARE), LONGEST_PAUSE)
        holders = self._holders | self._holders_below(new)
        if self._orphans and proc.now() >= self._look_again_at:
            began = time.process_time()
            holders = self._holders_below(self._orphans)
            self._look_again_at = proc.now() + (time.process_time() - began) / MOST_CPU_SHARE
        has_news, self._holders = not holders <= self._holders, holders if self._orphans else set()
        if not (has_news or (self._holders and proc.now() >= self._sweep_again_at)):
            return False
        self._again_seconds = FIRST_AGAIN_SECONDS if has_news else min(2 * self._again_seconds, LONGEST_AGAIN_SECONDS)
        self._sweep_again_at = proc.now() + self._again_seconds
        return True

    def _new_orphans(self) -> set[int]:
        if (listed := proc.list_of_children(self._adopter)) == self._listed:
            return set()
        children = set(map(int, listed.split()))
        new = set(filter(self._is_ours, children - self._known))
        self._listed, self._known, self._orphans = listed, children, (self._orphans & children) | new
        return new

    def _holders_below(self, orphans: set[int]) -> set[int]:
        tree = list(orphans)
        for pid in tree:
            tree += map(int, proc.list_of_children(pid).split())
        return set(filter(self._may_hold, tree))

    def _may_hold(self, pid: int) -> bool:
        try:
            names = os.listdir(f"/proc/{pid}/fd")
            return any(self._devices.may_be_one(os.readlink(f"/proc/{pid}/fd/{name}")) for name in names)
        except PermissionError:  # Only a sweep can tell.
            return True
        except OSError:  # It has gone, or has just closed a file. The next look will show.
            return pid in self._holders and os.path.exists(f"/proc/{pid}")
