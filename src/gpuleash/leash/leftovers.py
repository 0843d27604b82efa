"""Tell `Ending` what is left of a command's tree, and how patient to be with each part."""

from __future__ import annotations

import copy
import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from gpuleash.end.loop import MOMENT_SECONDS, POLL_SECONDS, Ending, Sight, Target
from gpuleash.end.progress import PATIENT_SECONDS, QUIET_SECONDS
from gpuleash.leash import kernel
from gpuleash.node import deadline, proc
from gpuleash.node.claims import TERM, Claims
from gpuleash.node.examine import examine
from gpuleash.node.gpus import Devices, label
from gpuleash.node.proc import Process
from gpuleash.text import decode, printable, processes

READ_SECONDS = 1.0
REEXAMINE_SECONDS = 1.0
MOST_BLIND_LOOKS = 1000  # In a row, before pausing between them.
HOLDERS, REST = "holders", "rest"

MOST_REAPS = 4096  # At a time, or a process that forks without pause could keep us here.

MOST_NAMED = 4
MAYBE_A_GPU = frozenset({"unknown"})  # The devices of a process that cannot be read.

Key = tuple[int, int]


class Terms(NamedTuple):
    grace: float
    grace_ends: float
    kill_wait: float
    gentle: bool = False  # A catchable signal went round, so a pause may be part of a shutdown.
    untold: Callable[[Process], bool] = lambda process: False  # Still at its work, as nothing has asked it to stop.
    had_sigterm: Callable[[Process], bool] = lambda process: False


class Leftovers:
    """`attend` is called between looks. It returns True to cut the grace short."""

    def __init__(self, tree: Tree, terms: Terms, account: Account, attend: Callable[[], bool]) -> None:
        self._tree, self._terms, self._account, self._attend = tree, terms, account, attend
        self._claims = Claims(shared=False)
        self._grace_ends = terms.grace_ends
        self._devices: Devices | None = None
        self._examined: dict[tuple[int, int], float] = {}
        self._first_in_line: set[tuple[int, int]] = set()
        self._blind_looks = 0

    def end(self) -> None:
        ending = Ending(self._terms.kill_wait, self._claims, after=self._account.note)
        slack = PATIENT_SECONDS + 3 * MOMENT_SECONDS + self._terms.kill_wait
        began = proc.now()
        seconds = max(self._grace_ends - began, 0) + slack
        left: Sequence[Target] = ()
        while not left and self._tree.reap() and proc.now() < began + seconds:
            left = ending.run(self._find, seconds)
            if self._tree.spared:  # They are children too, so `reap` never says that none is left.
                break
        self._account.close(left, ending.refused, unseen=not left and not self._tree.spared and self._tree.reap())

    def _find(self) -> Sight:
        if self._attend():
            self._grace_ends = 0.0
        if not self._tree.reap():
            return Sight(())
        processes = self._tree.look()
        self._blind_looks = 0 if processes else self._blind_looks + 1
        if self._blind_looks > MOST_BLIND_LOOKS:
            time.sleep(POLL_SECONDS)
        self._examine(processes)
        urgent, kin = self._around_holders(processes)
        self._first_in_line = self._first_in_line or self._choose_first(processes, urgent)
        targets = []
        for process in processes:
            self._account.names[process.key] = process.name
            if self._terms.had_sigterm(process):
                self._claims.take(process.key, TERM)
            patience = QUIET_SECONDS if process.pid in urgent and not self._terms.gentle else PATIENT_SECONDS
            # A short grace must leave time to act on the SIGTERM.
            quiet = 0.0 if process.key in self._first_in_line else min(patience, self._terms.grace / 3)
            # What a process held cannot be read once it is exiting, which is when a GPU takes its time.
            devices = self._account.devices.get(process.key) or (MAYBE_A_GPU if process.exiting else frozenset())
            family = HOLDERS if process.pid in urgent else REST
            targets.append(
                Target(*process.key, process.ppid, self._grace_ends, quiet, family, family == HOLDERS, None, devices)
            )
        return Sight(targets, settled=False, kin={HOLDERS: kin})

    def _examine(self, processes: list[Process]) -> None:
        now = proc.now()
        if self._devices and now > self._grace_ends + MOMENT_SECONDS:
            return  # Only speed catches a process that keeps changing its pid.
        due = {p.key: copy.copy(p) for p in processes if now >= self._examined.get(p.key, 0) + REEXAMINE_SECONDS}
        devices = self._devices = self._devices or Devices()
        wedged = deadline.each(lambda key: examine(due[key], devices, environ=False), list(due), READ_SECONDS)
        for key, process in due.items():
            self._examined[key] = float("inf") if key in wedged else now
            if process.devices:
                self._account.devices[key] = process.devices
            elif process.unseen or key in wedged:
                self._account.devices.setdefault(key, MAYBE_A_GPU)

    def _around_holders(self, processes: list[Process]) -> tuple[set[int], list[int]]:
        """The GPU holders with their supervisors, and the holders' other descendants."""
        holders = {process.pid for process in processes if process.key in self._account.devices}
        urgent, below = set(holders), set(holders)
        for process in reversed(processes):
            if process.pid in urgent:
                urgent.add(process.ppid)
        for process in processes:
            if process.ppid in below:
                below.add(process.pid)
        return urgent, sorted(below - urgent)

    def _choose_first(self, processes: list[Process], urgent: set[int]) -> set[tuple[int, int]]:
        """Who gets SIGTERM at once: it goes down the tree, and stops at each process that has a handler for it.

        torchrun passes it on, and ours would be the second. A trainer that is saving fails if its workers die.
        A log filter beside a GPU holder has to outlast it.
        """
        trusted: set[int] = set()
        chosen = set()
        for process in processes:
            if process.ppid in trusted or not self._terms.untold(process):
                trusted.add(process.pid)
                continue
            if kernel.catches(process.pid, signal.SIGTERM):
                trusted.add(process.pid)
            if not urgent or process.pid in urgent or process.key == self._account.command:
                chosen.add(process.key)
        return chosen


class Tree:
    """Everything below this process. For a subreaper that is all it ever started, however they tried to get away."""

    def __init__(self) -> None:
        self._me = os.getpid()
        self._listed = os.path.exists(f"/proc/{self._me}/task/{self._me}/children")
        self.statuses: dict[int, int | None] = {}  # Add a child's pid, and `reap` fills in how it ended.
        self.spared: set[tuple[int, int]] = set()  # Left out, with all that is below them.

    def reap(self) -> bool:
        """Returns whether any child is left.

        False is proof that all is released: a process can be reaped only when its last thread has closed its files,
        and no fork can slip past the kernel's own count.
        """
        for _ in range(MOST_REAPS):
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                break
            if self.statuses.get(pid, 0) is None:
                self.statuses[pid] = os.waitstatus_to_exitcode(status)
        return True

    def look(self) -> list[Process]:
        """The live descendants, parents first. One that is being born or adopted may be missed."""
        children_of = _listed_children if self._listed else _scanned_children()
        found = self._confirmed(children_of(self._me), self._me)
        for parent in found:
            children = self._confirmed(children_of(parent.pid), parent.pid)
            if children and proc.is_alive(*parent.key):  # Or the pid, and the children, may be a stranger's.
                found.extend(children)
        return found

    def _confirmed(self, pids: list[int], parent: int) -> list[Process]:
        """The start time is read before the parent, so a pid that changes hands meanwhile is never signalled."""
        found = []
        for pid in pids:
            try:
                stat, process = proc.stat(pid), proc.process(pid)
            except PermissionError:
                continue
            if stat and process and not stat.dead and process.ppid == parent and (pid, stat.start) not in self.spared:
                process.start, process.name = stat.start, stat.name
                process.exiting = bool(stat.flags & proc.PF_EXITING)
                found.append(process)
        return found


def _listed_children(pid: int) -> list[int]:
    try:
        lists = [proc.read(f"/proc/{pid}/task/{tid}/children", whole=True) for tid in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []
    return list({int(child) for text in lists for child in (text or b"").split()})


def _scanned_children() -> Callable[[int], list[int]]:
    """For kernels without CONFIG_PROC_CHILDREN."""
    children: dict[int, list[int]] = {}
    for pid in proc.pids():
        try:
            if process := proc.process(pid):
                children.setdefault(process.ppid, []).append(pid)
        except PermissionError:
            continue
    return lambda pid: children.get(pid, [])


def program_name(command: Sequence[bytes]) -> str:
    return printable(decode(command[0].rpartition(b"/")[2][:80]))


class Account:
    """What was ended and what is left, in words."""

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
