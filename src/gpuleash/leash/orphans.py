"""`run --reap-at parent`: while the command runs, end each orphan of its tree that pins a GPU. kill/ decides which."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from gpuleash.kill import loop
from gpuleash.leash.account import Account
from gpuleash.leash.channel import say
from gpuleash.leash.tree import Tree
from gpuleash.model import COMMAND_RUNS, Command, Decision, Hook, Settings, Snapshot, Turn
from gpuleash.node import proc
from gpuleash.node.examine import Examiner
from gpuleash.node.gpu_memory import Readings
from gpuleash.node.history import History
from gpuleash.scan.listed import Listed
from gpuleash.scan.lookout import Lookout
from gpuleash.scan.occasion import seen_by


class Orphans(loop.Caller):
    """The keeper calls `look` between its other duties. `history` goes on to the clean-up after the command."""

    def __init__(self, tree: Tree, history: History, settings: Settings, account: Callable[[], Account]) -> None:
        self._tree, self._history, self._settings, self._new_account = tree, history, settings, account
        self._account = account()
        self._lookout = Lookout(os.getpid(), lambda pid: pid not in self._not_orphans())
        self._loop: loop.Loop | None = None
        self._nvml = Readings(history, lambda message: None)

    def look(self) -> float:
        """Take the next turn of a sweep, or start one if there is cause. Returns the seconds until the next call."""
        if self._loop is None and self._lookout.is_time_to_sweep():
            self._hook, self._examiner, self._listed = Hook(name="run", time=proc.now()), Examiner(), Listed()
            self._loop, self._nvml = loop.Loop(self, self._history), Readings(self._history, lambda message: None)
        if self._loop and (pause := self._loop.turn()) is not None:
            return pause
        self.stop()
        return self._lookout.pause

    def stop(self) -> None:
        """End the sweep, if there is one, and say what it has ended."""
        if self._loop:
            self._nvml.close()
            for line in self._account.of_orphans():
                say(line)
            self._loop, self._account = None, self._new_account()

    def scan(self) -> Snapshot:
        self._tree.reap()
        self._nvml.poll()
        listed = {each.pid: each for each in self._tree.look(but=self._not_orphans() - {self._account.command[0]})}
        found = self._examiner.examine(listed.values())
        found = {pid: each for pid, each in found.items() if each.start == listed[pid].start}
        snapshot = Snapshot(
            now=proc.now(), hook=self._hook, settings=self._settings, processes=found, tree=found,
            adopters=frozenset({os.getpid()}), devices=self._examiner.device_names,
            command=Command(pid=self._account.command[0], ended_at=COMMAND_RUNS),
        )  # fmt: skip
        return seen_by(self._hook, snapshot).but(memory=self._listed.memory(self._nvml.latest, snapshot))

    def _not_orphans(self) -> set[int]:
        """Returns the keeper's own children: the command, the witness and NVML's helper."""
        running = {pid for pid, status in self._tree.statuses.items() if status is None}
        return running | {self._nvml.helper or 0}

    def with_gpu_memory(self, snapshot: Snapshot, decisions: Sequence[Decision]) -> Snapshot:
        if self._nvml.was_opened or not any(each.pins for each in decisions):
            return snapshot
        return snapshot.but(memory=self._listed.memory(self._nvml.first(), snapshot))

    def after_signals(self, turn: Turn) -> float | None:
        self._account.note(turn)
        return loop.USUAL_PAUSE if turn.awaited else None
