"""Tell `Ending` what is left of a command's tree, and how patient to be with each part."""

from __future__ import annotations

import copy
import signal
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuleash.end.loop import MOMENT_SECONDS, POLL_SECONDS, Ending, Sight, Target
from gpuleash.end.progress import PATIENT_SECONDS, QUIET_SECONDS
from gpuleash.leash import kernel
from gpuleash.leash.account import MAYBE_A_GPU, Account
from gpuleash.leash.tree import Tree
from gpuleash.node import deadline, proc
from gpuleash.node.claims import TERM, Claims
from gpuleash.node.examine import examine
from gpuleash.node.gpus import Devices
from gpuleash.node.proc import Process

READ_SECONDS = 1.0
REEXAMINE_SECONDS = 1.0
MOST_BLIND_LOOKS = 1000  # In a row, before pausing between them.
HOLDERS, REST = "holders", "rest"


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
