"""Pass the holder's signals on to the command, unless it has had them, and remember who was told what.

A signal does not say whom else it was sent to. The witness is a process that nobody means to signal, placed so that
it is hit whenever the command is: in its process group (Ctrl-C, killpg), among the same descendants (scancel), and
with its command line (pkill -f). "gpuleash" is not in its name, because `pkill gpuleash` misses the command.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
from typing import cast

from gpuleash.kill.signal import send
from gpuleash.leash import kernel
from gpuleash.leash.channel import Channel, readable
from gpuleash.leash.kernel import CATCHABLE, Inbox, Mail
from gpuleash.node import proc

SETTLE_SECONDS = 0.25  # scancel and pkill signal one process after another.
MATCH_SECONDS = 5.0  # How long a busy machine may take to bring the holder's copy of what the witness heard.
BURST_SECONDS = 1.0
STOP_REQUESTS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)

PING = Mail(0)
ANSWER_SECONDS = 2.0  # It may have been stopped along with its group.


class Relay:
    def __init__(self, command: tuple[int, int], group: int, witness: Witness) -> None:
        self._command, self._group, self._witness = command, group, witness
        self._matched: dict[int, float] = {}
        self._had: dict[int, float] = {}  # Signals that the command got, and could act on.
        self.keeper_heard: dict[int, float] = {}
        self.fatal: set[int] = set()  # Passed on to a command that had no handler for them.
        self.all_had_sigterm = -math.inf

    def pass_on(self, number: int, alive: bool) -> bool:
        """Returns whether the holder alone had been sent it."""
        shared = self.is_echo(number)
        if alive and not (shared and self._reached(self._command[0], number)):
            if kernel.catches(self._command[0], number):
                self._had[number] = proc.now()
            else:
                self.fatal.add(number)
            wake = [signal.SIGCONT] if number == signal.SIGTERM else []
            with contextlib.suppress(PermissionError):
                send(*self._command, cast(signal.Signals, number), *wake)  # Real-time signals have no member.
        return not shared

    def is_echo(self, number: int) -> bool:
        """Returns whether others than the holder have had this one too.

        A hearing answers for one copy, or one burst.
        """
        heard = self._last_heard(number)
        if proc.now() > heard + (BURST_SECONDS if self._matched.get(number) == heard else MATCH_SECONDS):
            return False
        self._matched[number] = heard
        return True

    def take_stock(self) -> None:
        """Note what has reached the command directly."""
        self._witness.catch_up()
        for number in {*self._witness.heard, *self.keeper_heard}:
            when = self._last_heard(number)
            if self._reached(self._command[0], number) and not kernel.ignores(self._command[0], number):
                self._had[number] = max(when, self._had.get(number, when))
        if self._reached_everyone(signal.SIGTERM):
            self.all_had_sigterm = self._witness.heard[signal.SIGTERM]

    def was_told(self, numbers: tuple[int, ...], within: float) -> bool:
        since = proc.now() - max(within, MATCH_SECONDS)
        return any(self._had.get(number, -math.inf) > since for number in numbers)

    def heard_of(self, numbers: tuple[int, ...]) -> bool:
        return any(self._last_heard(number) > -math.inf for number in numbers)

    def was_left_out(self, pid: int, fatal: int) -> bool:
        """Returns whether the command has died of a request to stop that this process did not get.

        Ctrl-C misses a rank in a session of its own, and a script starts its background jobs with SIGINT and SIGQUIT
        ignored. A trainer that ignores only SIGINT may have had it, and be saving.
        """
        if fatal not in (signal.SIGINT, signal.SIGTERM) or fatal not in self._had:
            return False
        if not self.heard_of((fatal,)):  # It came through us. Python catches SIGINT only to die of it.
            return fatal == signal.SIGINT
        deaf = fatal == signal.SIGINT and kernel.ignores(pid, signal.SIGINT) and kernel.ignores(pid, signal.SIGQUIT)
        return deaf or not self._reached(pid, fatal)

    def had_ctrl_c(self, pid: int) -> bool:
        """Returns whether a SIGINT has reached the process, and it can act on that."""
        has_come = self._reached(pid, signal.SIGINT) if self.heard_of((signal.SIGINT,)) else pid == self._command[0]
        return signal.SIGINT in self._had and has_come and kernel.catches(pid, signal.SIGINT)

    def _last_heard(self, number: int) -> float:
        return max(self._witness.heard.get(number, -math.inf), self.keeper_heard.get(number, -math.inf))

    def _reached_everyone(self, number: int) -> bool:
        """The keeper shares neither a group nor a name with the witness."""
        return abs(self.keeper_heard.get(number, math.inf) - self._witness.heard.get(number, -math.inf)) < MATCH_SECONDS

    def _reached(self, pid: int, number: int) -> bool:
        """Only what goes by descent hits the keeper: scancel, a sweep, an outer `gpuleash run`."""
        if self.keeper_heard.get(number, -math.inf) > self._last_heard(number) - MATCH_SECONDS:
            return True
        try:
            return os.getpgid(pid) == self._group
        except ProcessLookupError:
            return True


class Warnings:
    """Slurm's signals. `sbatch --signal` sends the same ones as `scancel`, and then the job goes on."""

    def __init__(self) -> None:
        self._ancestors = proc.ancestors(os.getpid())
        # A container may clear the environment, and only a node with the hooks sets the mark.
        self._in_job = "SLURM_JOB_ID" in os.environ or bool(proc.mark_of(os.getpid()))
        self._senders: dict[int, set[int]] = {}
        self._stepd, self._warned = kernel.NOBODY, -math.inf

    def hear(self, mail: Mail, for_holder: bool) -> None:
        if mail.number in STOP_REQUESTS and self._is_slurm(mail.sender):
            self._stepd, self._warned = mail.sender, proc.now()
        elif for_holder:
            self._senders.setdefault(mail.number, set()).add(mail.sender)

    def explain(self, number: int) -> bool:
        """Returns whether the holder's copies came from Slurm, or from a wrapper that Slurm has just told."""
        others = self._senders.pop(number, set())
        return not others or (others <= {*self._ancestors} and proc.now() < self._warned + MATCH_SECONDS)

    def step_is_over(self) -> bool:
        """Slurm's SIGKILL misses a run whose wrapper has died of its SIGTERM."""
        return self._stepd != kernel.OUTSIDE_ROOT and kernel.has_ended(self._stepd)

    def _is_slurm(self, sender: int) -> bool:
        if sender in (kernel.NOBODY, kernel.OUTSIDE_ROOT):
            return self._in_job and sender == kernel.OUTSIDE_ROOT
        with contextlib.suppress(PermissionError):
            if process := proc.process(sender):
                return process.name.startswith("slurmstepd")
        return self._in_job and sender in self._ancestors[-1:]  # Hidden by hidepid.


class Witness:
    """Start it with signals blocked. `foreign` are fds that it must not keep open."""

    def __init__(self, command: list[bytes], foreign: list[int]) -> None:
        self._channel, far = Channel.pair()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                for fd in (self._channel.fd, *foreign):
                    os.close(fd)
                kernel.rename(b"signal-witness", b" ".join([b"(witness)", *command]))
                _testify(far)
            finally:
                os._exit(0)
        far.close()
        self.fds = [self._channel.fd]  # Empty once it is gone.
        self.heard: dict[int, float] = {}
        self._unanswered = 0

    def listen(self) -> None:
        said = self._channel.requests()
        if said is None:
            self.fds = []
            return
        self._unanswered -= said.count(PING)
        self.heard.update((mail.number, proc.now()) for mail in said if mail != PING)

    def catch_up(self) -> None:
        """Return once `heard` has every signal that was sent before this call."""
        self._channel.request(PING)
        self._unanswered += 1
        while self.fds and self._unanswered and readable(self.fds, ANSWER_SECONDS):
            self.listen()

    def dismiss(self) -> None:
        """Only for a witness that has not been reaped, so that the pid is still its own."""
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)


def _testify(channel: Channel) -> None:
    inbox = Inbox(CATCHABLE)
    while True:
        readable([inbox.fd, channel.fd], None)
        if (pings := channel.requests()) is None:
            return
        channel.request(*inbox.take(), *pings)
