"""The only code that touches a leftover: the last check, MPS, the pidfd and the history."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
from collections.abc import Callable, Sequence

from gpuleash.kill import chase, rule
from gpuleash.model import KILL, TERM, TERM_ABOVE, Decision, Key, Signal, Snapshot
from gpuleash.node import forks, mps, proc
from gpuleash.node.history import History

FOLLOW_SECONDS = 0.02  # After each scan. A process that forks and exits in a loop does so many times in it.


def last_check(due: Sequence[Signal], snapshot: Snapshot, reread: Snapshot) -> list[Signal]:
    """Returns those of the signals that the settings, the records and the connections still allow.

    This can only spare.
    """
    if _what_is_reread(reread) == _what_is_reread(snapshot):
        return list(due)
    allowed = {decision.process.key for decision in rule.decide(reread) if decision.enforced}
    return [each for each in due if each.leftover.process.key in allowed]


def _what_is_reread(snapshot: Snapshot) -> tuple[object, ...]:
    return snapshot.settings, snapshot.records, snapshot.live, snapshot.sockets, snapshot.clients


class Sender:
    """`stand_in` replaces `send` where there are no real processes."""

    def __init__(self, history: History, stand_in: Callable[..., bool] | None = None) -> None:
        self._history, self._stand_in = history, stand_in
        self._mps: dict[Key, mps.Client | None] = {}
        self.refused: set[Key] = set()  # What the kernel would not let us signal.
        self.notices: list[str] = []  # What MPS has said.

    def prepare(self, due: Sequence[Signal]) -> None:
        """Find out which of them are MPS clients. That can be slow, and changes nothing."""
        fatal = [each.leftover.process for each in due if _is_fatal(each)]
        holders = [process for process in fatal if process.devices and process.key not in self._mps]
        clients = mps.clients_among(holders, self.notices.append) if holders and not self._stand_in else {}
        self._mps.update({process.key: clients.get(process.pid) for process in holders})

    def send_all(self, due: Sequence[Signal], snapshot: Snapshot) -> list[Signal]:
        """Returns those that were sent. MPS clients come last, because their daemon may be slow."""
        sent, patience = [], mps.Patience()
        for each in sorted(due, key=lambda each: self._mps.get(each.leftover.process.key) is not None):
            try:
                self._stop_mps_client(each, patience)
                sent += [each] if self._send(each) else []
            except PermissionError:
                self.refused.add(each.leftover.process.key)
        self._note_those_below_a_sigterm(snapshot)
        missed = None if self._stand_in else chase.one_to_follow(due, sent, snapshot)
        return sent + self._follow(missed) if missed else sent

    def _follow(self, missed: Signal) -> list[Signal]:
        """Returns the SIGKILLs that reached its new forks."""
        caught: dict[Key, Signal] = {}
        with contextlib.suppress(PermissionError):
            for fork in forks.newborn(missed.leftover.process, FOLLOW_SECONDS):
                sigkill = missed.but(leftover=missed.leftover.but(process=fork))
                if fork.key not in caught and self._send(sigkill):
                    caught[fork.key] = sigkill
        return list(caught.values())

    def _stop_mps_client(self, due: Signal, patience: mps.Patience) -> None:
        """Killing a client that has work on the GPU can wreck the server's other clients."""
        key = due.leftover.process.key
        client = self._mps.get(key)
        if client and _is_fatal(due) and proc.is_alive(*key):
            self._mps[key] = None
            self.notices.append(client.terminate(patience))

    def _send(self, due: Signal) -> bool:
        key, send_to = due.leftover.process.key, self._stand_in or send
        if due.kind == TERM:
            # The note comes first, so that no two sweeps both send one. A stopped process also has to be woken.
            return self._note(due.leftover, TERM) and send_to(*key, signal.SIGTERM, signal.SIGCONT)
        if not send_to(*key, signal.SIGKILL):
            return False
        self._note(due.leftover, TERM)
        self._note(due.leftover, KILL)
        return True

    def _note(self, leftover: Decision, kind: str) -> bool:
        return self._history.add(leftover.process.key, kind, leftover.job, leftover.known_pins)

    def _note_those_below_a_sigterm(self, snapshot: Snapshot) -> None:
        for process in snapshot.processes.values():
            sigterms = (self._history.get(above.key, TERM) for above in snapshot.ancestors(process))
            if nearest := next(filter(None, sigterms), None):
                self._history.add(process.key, TERM_ABOVE, nearest.job, time=nearest.time)


def _is_fatal(due: Signal) -> bool:
    """Returns whether the process cannot handle the signal. A client can no longer save once MPS has stopped it."""
    return due.kind == KILL or due.leftover.process.handles_term is False


def send(pid: int, start: int, *signals: signal.Signals) -> bool:
    """Signal the process that has this pid and this start time. Returns False if it is gone.

    The pidfd is opened before the check, so a pid that is reused after the check cannot be hit. Without
    pidfds (old kernels, some seccomp profiles and Python builds) that takes a lap of all pids within microseconds.
    """
    if pid <= 1:
        raise ValueError(f"refusing to signal pid {pid}")
    pidfd = _open_pidfd(pid)
    try:
        for position, number in enumerate(signals):
            if not proc.is_alive(pid, start):
                return position > 0
            with contextlib.suppress(ProcessLookupError):
                if pidfd is None or not _sent_through(pidfd, number):
                    os.kill(pid, number)
        return True
    finally:
        if pidfd is not None:
            os.close(pidfd)


def _open_pidfd(pid: int) -> int | None:
    try:
        return os.pidfd_open(pid)
    except (OSError, AttributeError):  # If the process is gone, the check of its start time says so.
        return None


def _sent_through(pidfd: int, number: signal.Signals) -> bool:
    try:
        signal.pidfd_send_signal(pidfd, number)
    except AttributeError:
        return False
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.EPERM):  # Either may be seccomp. kill(2) gives the true answer.
            return False
        raise
    return True
