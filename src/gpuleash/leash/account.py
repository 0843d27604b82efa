"""What was ended and what is left, in words."""

from __future__ import annotations

import signal
from collections import Counter
from collections.abc import Collection, Sequence

from gpuleash.end.loop import Target
from gpuleash.node.gpus import label
from gpuleash.text import decode, printable, processes

MOST_NAMED = 4
MAYBE_A_GPU = frozenset({"unknown"})  # The devices of a process that cannot be read.

Key = tuple[int, int]


def program_name(command: Sequence[bytes]) -> str:
    return printable(decode(command[0].rpartition(b"/")[2][:80]))


class Account:
    def __init__(self, program: str, command: Key) -> None:
        self.command = command
        self.names: dict[Key, str] = {}
        self.devices: dict[Key, frozenset[str]] = {}
        self.lines: list[str] = []
        self.free = True
        self._program = program
        self._signalled: dict[Key, signal.Signals] = {}

    def note(self, number: signal.Signals, targets: Sequence[Target]) -> None:
        self._signalled.update((target.key, number) for target in targets)

    def close(self, left: Sequence[Target], refused: Collection[Key], unseen: bool) -> None:
        for target in left:
            self._signalled.pop(target.key, None)
        if self._signalled and self._signalled != {self.command: signal.SIGTERM}:
            self.lines.append(self._ended())
        if stuck := [target.key for target in left if target.key not in refused]:
            self.lines.append(f"{self._listed(stuck)} outlived SIGKILL{self._gpus(stuck)}. Tell the node's admin.")
        if foreign := [target.key for target in left if target.key in refused]:
            self.lines.append(f"not permitted to end {self._listed(foreign)}{self._gpus(foreign)}: another user's.")
        if unseen:
            self.lines.append(f"{self._program} left a process that could be neither seen nor ended.")
        self.free = not unseen and not any(target.devices for target in left)

    def _ended(self) -> str:
        others = [key for key in self._signalled if key != self.command]
        if self.command not in self._signalled:
            what = f"{processes(len(others))} that {self._program} left behind"
        else:
            what = f"{self._program} and {processes(len(others))} that it started" if others else self._program
        counts = Counter(printable(self.names[key]) for key in others)
        names = [name if count == 1 else f"{name} x{count}" for name, count in counts.most_common()]
        killed = sum(number == signal.SIGKILL for number in self._signalled.values())
        details = f": {_some(names)}" if names else ""
        return f"ended {what}{self._gpus(self._signalled)}{details}." + f" {killed} needed SIGKILL." * bool(killed)

    def _listed(self, keys: Sequence[Key]) -> str:
        return _some([f"pid {key[0]} ({printable(self.names[key])})" for key in keys])

    def _gpus(self, keys: Collection[Key]) -> str:
        devices = {device for key in keys for device in self.devices.get(key, ())} - MAYBE_A_GPU
        return f" ({label(devices)})" if devices else ""


def _some(items: Sequence[str]) -> str:
    return ", ".join(items[:MOST_NAMED]) + f" and {len(items) - MOST_NAMED} more" * (len(items) > MOST_NAMED)
