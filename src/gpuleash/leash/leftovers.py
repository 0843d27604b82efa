"""End what is left of a command's tree, by the sweep's rule for what has finished, and say so."""

from __future__ import annotations

import signal
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from gpuleash.hooks import table as moments
from gpuleash.kill.loop import POLL_SECONDS, Ending, Sent
from gpuleash.leash.tree import Tree
from gpuleash.model import DESCENT, END, TERM, Key, Process, Snapshot, Verdict
from gpuleash.node import proc, sockets
from gpuleash.node.claims import Claims
from gpuleash.node.examine import Examiner
from gpuleash.node.gpus import label
from gpuleash.rule.finished import MOMENT_SECONDS
from gpuleash.settings import Settings
from gpuleash.text import decode, printable, processes

MOST_BLIND_LOOKS = 1000  # In a row, before pausing between them.
UNSEEN_SECONDS = 15.0  # After the grace, for a child that shows in no look.
MOST_NAMED = 4
MAYBE_A_GPU = frozenset({"unknown"})  # The devices of a process that cannot be read.


class Terms(NamedTuple):
    grace: float
    grace_ends: float
    kill_wait: float
    gentle: bool = False  # A catchable signal went round, so a pause may be part of a shutdown.
    untold: Callable[[Process], bool] = lambda process: False  # Still at its work, as nothing has asked it to stop.
    had_sigterm: Callable[[Process], bool] = lambda process: False
    crashed: bool = False  # The command failed, and not of a request to stop.


class Leftovers:
    """`attend` is called between looks. It returns True to cut the grace short."""

    def __init__(self, tree: Tree, terms: Terms, account: Account, attend: Callable[[], bool]) -> None:
        self._tree, self._terms, self._account, self._attend = tree, terms, account, attend
        self._claims, self._examiner = Claims(shared=False), Examiner()
        self._settings = Settings(grace_seconds=terms.grace, kill_wait_seconds=terms.kill_wait)
        self._since = terms.grace_ends - terms.grace
        self._moment = moments.Moment(kind=moments.RUN, time=proc.now())
        self._first_in_line: set[Key] | None = None

    def end(self) -> None:
        ending, blind_looks, left = Ending(self._claims), 0, list[Verdict]()
        give_up = max(self._terms.grace_ends, proc.now()) + self._terms.kill_wait + UNSEEN_SECONDS
        while self._tree.reap() and proc.now() < give_up:
            if self._attend():
                self._settings = Settings(grace_seconds=0.0, kill_wait_seconds=self._terms.kill_wait)
            snapshot = self._look()
            left = self._verdicts(snapshot)
            orders = ending.plan(left, snapshot.but(claims=dict(self._claims.known)))
            self._account.note(ending.signal(ending.due(orders, snapshot), snapshot))
            awaited = ending.worth_waiting_for(orders, snapshot.now)
            if not awaited and (left or self._tree.spared):  # The spared are children too, and `reap` counts them.
                break
            blind_looks = 0 if left else blind_looks + 1
            time.sleep(ending.pause(awaited, snapshot) if left else POLL_SECONDS * (blind_looks > MOST_BLIND_LOOKS))
            left = []
        self._account.close(left, ending.refused, unseen=not left and not self._tree.spared and self._tree.reap())

    def _look(self) -> Snapshot:
        listed = {process.pid: process for process in self._tree.look()}
        late = (
            self._first_in_line is not None and proc.now() > self._since + self._settings.grace_seconds + MOMENT_SECONDS
        )
        # Only speed catches a process that keeps changing its pid.
        found = self._examiner.skim(listed) if late else self._examiner.examine(listed.values())
        found = {pid: process for pid, process in found.items() if process.start == listed[pid].start}
        return Snapshot(
            now=proc.now(), moment=self._moment, settings=self._settings, suspects=found, tree=found,
            settled=not late or self._examiner.traces.keys() <= self._account.names.keys(),
            traces=self._examiner.traces, sockets={} if late else sockets.of(found.values()),
        )  # fmt: skip

    def _verdicts(self, snapshot: Snapshot) -> list[Verdict]:
        terms, account, stakes = self._terms, self._account, dict[int, frozenset[str]]()
        for process in snapshot.suspects.values():
            account.names[process.key] = process.name
            # What a process held cannot be read once it is exiting, which is when a GPU takes its time.
            if process.devices or ((process.unseen or process.exiting) and process.key not in account.devices):
                account.devices[process.key] = process.devices or MAYBE_A_GPU
            for each in (process, *snapshot.ancestors(process)) if process.key in account.devices else ():
                stakes[each.pid] = stakes.get(each.pid, frozenset()) | account.devices[process.key]
            if terms.had_sigterm(process):
                self._claims.take(process.key, TERM)
        if self._first_in_line is None and snapshot.suspects:  # A log filter has to outlast the holder that feeds it.
            first = (p for p in snapshot.suspects.values() if not stakes or p.pid in stakes or p.key == account.command)
            self._first_in_line = {process.key for process in first if terms.untold(process)}
        return [
            Verdict(
                process=process, action=END, evidence=DESCENT, reason="command-over", settings=self._settings,
                since=self._since, stake=stakes.get(pid, frozenset()), hurry=process.key in (self._first_in_line or ()),
                asked=terms.gentle and not (process.forked or terms.untold(process)),
                crashed=terms.crashed and process.session != pid,
            )
            for pid, process in snapshot.suspects.items()
        ]  # fmt: skip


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

    def note(self, sent: Sent) -> None:
        self._signalled.update((verdict.process.key, number) for number, each in sent.items() for verdict in each)

    def close(self, verdicts: Sequence[Verdict], refused: Collection[Key], unseen: bool) -> None:
        left = [verdict.process.key for verdict in verdicts]
        for key in left:
            self._signalled.pop(key, None)
        if self._signalled and self._signalled != {self.command: signal.SIGTERM}:
            self.lines.append(self._ended())
        if stuck := [key for key in left if key not in refused]:
            self.lines.append(f"{self._listed(stuck)} outlived SIGKILL{self._gpus(stuck)}. Tell the node's admin.")
        if foreign := [key for key in left if key in refused]:
            self.lines.append(f"not permitted to end {self._listed(foreign)}{self._gpus(foreign)}: another user's.")
        if unseen:
            self.lines.append(f"{self._program} left a process that could be neither seen nor ended.")
        self.free = not unseen and not any(key in self.devices for key in left)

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
