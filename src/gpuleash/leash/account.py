"""What `run` and `launch` tell their user: what was ended, what is left, and what they are waiting for."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import Counter
from collections.abc import Collection, Sequence

from gpuleash.model import KILL, TERM, Decision, Key, Turn, gpu_numbers
from gpuleash.node.gpu_memory import Readings
from gpuleash.node.gpus import label
from gpuleash.node.history import History
from gpuleash.text import decode, printable, processes

MOST_NAMED = 4
MAYBE_A_GPU = frozenset({"unknown"})  # The devices of a process that cannot be read.


def program_name(command: Sequence[bytes]) -> str:
    return printable(decode(command[0].rpartition(b"/")[2][:80]))


class Account:
    def __init__(self, program: str, command: Key) -> None:
        self.command = command
        self.names: dict[Key, str] = {}
        self.lines: list[str] = []
        self.free = True  # Nothing that may hold a GPU is left, but for what is in use.
        self.in_use: list[Key] = []
        self._program = program
        self._devices: dict[Key, frozenset[str]] = {}
        self._signalled: dict[Key, str] = {}

    @property
    def gpu_is_in_use(self) -> bool:
        return any(key in self._devices for key in self.in_use)

    def note(self, turn: Turn) -> None:
        for process in turn.snapshot.processes.values():
            self.names[process.key] = process.name
            # What a process held cannot be read once it is exiting, which is when a GPU takes its time.
            if process.devices or ((process.unseen or process.exiting) and process.key not in self._devices):
                self._devices[process.key] = process.devices or MAYBE_A_GPU
        if turn.snapshot.memory:  # NVML has said which of its open GPUs each is on.
            self._devices.update((each.process.key, each.pins) for each in turn.decisions if each.pins)
        self._signalled.update((each.leftover.process.key, each.kind) for each in turn.sent)

    def waiting_for(self, turn: Turn) -> str:
        keys = [each.leftover.process.key for each in turn.awaited]
        seconds = max(each.leftover.grace_ends for each in turn.awaited) - turn.snapshot.now
        return f"waiting for what {self._program} started to finish, for up to {seconds:.0f} s: {self._listed(keys)}."

    def close(self, decisions: Sequence[Decision], refused: Collection[Key], unseen: bool) -> None:
        self.in_use = [each.process.key for each in decisions if each.use]
        left = [each.process.key for each in decisions if not each.use]
        for key in left:
            self._signalled.pop(key, None)
        if self._signalled and self._signalled != {self.command: TERM}:
            self.lines.append(self._ended())
        if self.in_use:
            what = f"{self._listed(self.in_use)}{self._gpus(self.in_use)}"
            self.lines.append(f"leaving {what} running for as long as another run is connected to it.")
        if stuck := [key for key in left if key not in refused]:
            self.lines.append(f"{self._listed(stuck)} outlived SIGKILL{self._gpus(stuck)}. Tell the node's admin.")
        if foreign := [key for key in left if key in refused]:
            self.lines.append(f"not permitted to end {self._listed(foreign)}{self._gpus(foreign)}: another user's.")
        if unseen:
            self.lines.append(f"{self._program} left a process that could be neither seen nor ended.")
        self.free = not unseen and not any(key in self._devices for key in left)

    def of_orphans(self) -> list[str]:
        """Returns a line on what was ended while the command ran, if anything was."""
        if not (keys := list(self._signalled)):
            return []
        return [f"ended {processes(len(keys))} whose parent had gone{self._gpus(keys)}: {self._listed(keys)}."]

    def _ended(self) -> str:
        others = [key for key in self._signalled if key != self.command]
        if self.command not in self._signalled:
            what = f"{processes(len(others))} that {self._program} left behind"
        else:
            what = f"{self._program} and {processes(len(others))} that it started" if others else self._program
        counts = Counter(printable(self.names[key]) for key in others)
        names = [name if count == 1 else f"{name} x{count}" for name, count in counts.most_common()]
        killed = sum(kind == KILL for kind in self._signalled.values())
        details = f": {_some(names)}" if names else ""
        return f"ended {what}{self._gpus(self._signalled)}{details}." + f" {killed} needed SIGKILL." * bool(killed)

    def _listed(self, keys: Sequence[Key]) -> str:
        return _some([f"pid {key[0]} ({printable(self.names[key])})" for key in keys])

    def _gpus(self, keys: Collection[Key]) -> str:
        devices = {device for key in keys for device in self._devices.get(key, ())} - MAYBE_A_GPU
        if len(gpu_numbers(devices)) == len(gpu_numbers(os.listdir("/dev"))) > 1:  # As any rank has, whichever it uses.
            return " (all GPUs open)"
        return f" ({label(devices, _smi_numbers() if gpu_numbers(devices) else {})})" if devices else ""


@functools.cache
def _smi_numbers() -> dict[int, int]:
    with contextlib.closing(Readings(History(shared=False), lambda message: None)) as nvml:
        nvml.first()
        return nvml.smi_numbers()


def _some(items: Sequence[str]) -> str:
    return ", ".join(items[:MOST_NAMED]) + f" and {len(items) - MOST_NAMED} more" * (len(items) > MOST_NAMED)
