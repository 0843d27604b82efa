"""What sweeps have done to each process, so that two at once neither signal it twice nor count it twice.

A claim is a symlink, because symlink(2) makes a name and its text in one step, or fails. Nothing follows it.
"""

from __future__ import annotations

import os

from gpuleash.node import proc, state

SEEN, TERM, KILL = "seen", "term", "kill"
HELPER = "helper"  # A child of a sweep that reads NVML, and so holds the GPUs.


class Claim:
    def __init__(self, text: str) -> None:
        version, time, pid, start, job, devices = text.split(" ")
        if version != state.VERSION:
            raise ValueError(version)
        self.time = int(time) / 1000
        self.sweeper = int(pid), int(start)
        self.job = int(job) or None
        self.devices = frozenset(filter(None, devices.split(",")))


class Claims:
    """Without `shared`, or where /run cannot be written, claims last only as long as this object."""

    def __init__(self, shared: bool) -> None:
        self._shared = shared
        self._known: dict[tuple[int, int, str], Claim] = {}
        self._read: set[str] = set()
        self._me: tuple[int, int] | None = None

    @property
    def me(self) -> tuple[int, int]:
        if self._me is None:
            own = proc.stat(os.getpid())
            self._me = os.getpid(), own.start if own else 0
        return self._me

    def refresh(self) -> None:
        try:
            place = state.directory("claims")
            names = set(os.listdir(place)) - self._read
        except OSError:
            return
        for name in names:
            self._read.add(name)
            try:
                pid, start, kind = name.split(".")
                self._known.setdefault((int(pid), int(start), kind), Claim(os.readlink(f"{place}/{name}")))
            except (OSError, ValueError):
                continue

    def get(self, key: tuple[int, int], kind: str) -> Claim | None:
        return self._known.get((*key, kind))

    def living(self, kind: str) -> dict[int, Claim]:
        """By pid, the claims of one kind on processes that are alive."""
        self.refresh()
        return {key[0]: claim for key, claim in self._known.items() if key[2] == kind and proc.is_alive(*key[:2])}

    def take(
        self, key: tuple[int, int], kind: str, job: int | None = None, devices: frozenset[str] = frozenset()
    ) -> bool:
        """Returns whether this sweep is the first to claim it."""
        if self.get(key, kind):
            return False
        text = f"{state.VERSION} {int(proc.now() * 1000)} {self.me[0]} {self.me[1]} {job or 0} {','.join(devices)}"
        try:
            if self._shared:
                os.symlink(text, f"{state.directory('claims', create=True)}/{key[0]}.{key[1]}.{kind}")
        except FileExistsError:
            self.refresh()
            if self.get(key, kind):
                return False
        except OSError:
            pass
        self._known[(*key, kind)] = Claim(text)
        return True

    def is_mine_to_report(self, key: tuple[int, int]) -> bool:
        """The sweep that saw a process first reports on it, unless that sweep is gone."""
        claim = self.get(key, SEEN)
        return claim is None or claim.sweeper == self.me or not proc.is_alive(*claim.sweeper)

    def tidy(self) -> None:
        """Remove the claims on processes that are gone."""
        if not self._shared:
            return
        self.refresh()
        for pid, start, kind in self._known:
            if not proc.is_alive(pid, start) and self.is_mine_to_report((pid, start)):
                state.remove(f"{state.ROOT}/claims/{pid}.{start}.{kind}")
