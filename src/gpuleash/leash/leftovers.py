"""End what is left of a command's tree. This only says what is there: kill/ decides, as it does for the hooks."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

from gpuleash.kill import loop
from gpuleash.kill.timing import TERM_TO_KILL_SECONDS
from gpuleash.leash.account import Account
from gpuleash.leash.nameplate import Nameplate
from gpuleash.leash.tree import Tree
from gpuleash.model import NEVER, Command, Hook, Key, Process, Settings, Snapshot, Turn
from gpuleash.node import proc
from gpuleash.node.examine import Examiner
from gpuleash.node.history import History
from gpuleash.scan.connections import Connections
from gpuleash.scan.occasion import seen_by

MOST_BLIND_SCANS = 1000  # In a row, before pausing between them.
UNSEEN_SECONDS = loop.HOPELESS_SECONDS + 5.0  # After the grace, for a child that shows in no scan.
LINGERING_PAUSE = 1.0


class Terms(NamedTuple):
    grace: float
    grace_ends: float
    kill_wait: float
    gentle: bool = False  # A catchable signal went round, so a pause may be part of a shutdown.
    untold: Callable[[Process], bool] = lambda process: False  # Still at its work, as nothing has asked it to stop.
    had_sigterm: Callable[[Process], bool] = lambda process: False
    failed: bool = False  # The command did, and not of a request to stop.
    crashed: bool = False  # It died of a signal that is no request to stop.


class Leftovers(loop.Caller):
    """`attend` is called between scans, with the last turn. It returns True to cut the grace short."""

    def __init__(
        self, tree: Tree, terms: Terms, account: Account, history: History, attend: Callable[[Turn], bool]
    ) -> None:
        self._tree, self._terms, self._account, self._attend = tree, terms, account, attend
        self._examiner, self._connections = Examiner(), Connections()
        self._loop = loop.Loop(self, history)
        self._settings = Settings(grace_seconds=terms.grace, kill_wait_seconds=terms.kill_wait)
        self._hook = Hook(name="run", time=proc.now())
        self._at_first: dict[Key, Process] = {}
        self._untold: set[Key] = set()
        self._late_at = NEVER  # From then on, all that is left has had its SIGTERM, or is due SIGKILL.
        self._give_up_at = max(terms.grace_ends, proc.now()) + terms.kill_wait + UNSEEN_SECONDS
        self._blind_scans = 0
        self._lingers = False
        self._last: Turn | None = None

    def end(self) -> None:
        """Return once all has gone, or is in use by another run, or cannot be ended."""
        if self._tree.reap():
            self._loop.run()
        children_are_left = self._tree.reap()
        left = self._last.decisions if self._last and children_are_left else ()
        self._account.close(left, self._loop.refused, unseen=children_are_left and not (left or self._tree.spared))

    def linger(self) -> None:
        """Return once what was in use no longer is, and has been ended too."""
        self._lingers = True
        self._loop.run()

    def scan(self) -> Snapshot:
        listed = {process.pid: process for process in self._tree.look()}
        is_late = proc.now() > self._late_at
        # Only speed catches a process that keeps changing its pid, so then nothing more is read.
        found = listed if is_late else self._examiner.examine(listed.values())
        found = {pid: process for pid, process in found.items() if process.start == listed[pid].start}
        settled = bool(found) and not (is_late and any(each.key not in self._account.names for each in found.values()))
        snapshot = Snapshot(
            now=proc.now(), hook=self._hook, settings=self._settings, processes=found, tree=found, settled=settled
        )
        snapshot = self._connections.add_to(seen_by(self._hook, snapshot))
        return snapshot.but(command=self._command(snapshot))

    def _command(self, snapshot: Snapshot) -> Command:
        terms, processes = self._terms, snapshot.processes.values()
        if not self._at_first:
            self._at_first = {process.key: process for process in processes}
        # The holder may let go only later. What has been born since is a handler's helper, and needs no asking.
        if not self._lingers:
            self._untold |= {each.key for each in processes if each.key in self._at_first and terms.untold(each)}
        may_have_had = (each for each in processes if terms.gentle and not (each.forked or terms.untold(each)))
        is_running = any(process.key == self._account.command for process in processes)
        return Command(
            pid=self._account.command[0],
            ended_at=terms.grace_ends - terms.grace,
            failed=terms.failed,
            crashed=terms.crashed,
            left_a_holder=any(process.devices or process.unseen for process in self._at_first.values()),
            had_sigterm=frozenset(process.pid for process in processes if terms.had_sigterm(process)),
            may_have_had_request=frozenset(process.pid for process in may_have_had),
            missed_request=frozenset(process.pid for process in processes if process.key in self._untold),
            in_other_runs=frozenset() if is_running else _in_other_runs(snapshot),
        )

    def after_signals(self, turn: Turn) -> float | None:
        self._last, now = turn, turn.snapshot.now
        self._account.note(turn)
        if self._attend(turn):
            self._settings = self._settings.but(grace_seconds=0.0)
        in_use = any(each.use for each in turn.decisions)
        if turn.decisions:
            last_grace = NEVER if in_use else max(each.grace_ends for each in turn.decisions)
            self._late_at = last_grace + TERM_TO_KILL_SECONDS
        if self._lingers and turn.decisions:
            self._give_up_at = self._late_at + self._terms.kill_wait + UNSEEN_SECONDS
        if not self._tree.reap() or now > self._give_up_at:
            return None
        if turn.awaited or (in_use and self._lingers):
            self._blind_scans = 0
            return LINGERING_PAUSE
        if turn.decisions or self._tree.spared:  # The spared are children too, and `reap` counts them.
            return None
        self._blind_scans += 1
        return loop.SHORTEST_PAUSE if self._blind_scans > MOST_BLIND_SCANS else 0.0


def _in_other_runs(snapshot: Snapshot) -> frozenset[int]:
    """The clients that are below the keeper of another run. A run that this one is part of does not count."""
    clients = {
        pid for pids in snapshot.clients.values() for pid in pids if pid in snapshot.tree
    } - snapshot.processes.keys()
    own = {os.getpid(), *proc.ancestors(os.getpid())} if clients else set()
    return frozenset(pid for pid in clients if any(map(Nameplate.read, set(proc.ancestors(pid)) - own)))
