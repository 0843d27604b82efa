"""The keeper: the command's parent, and a subreaper, so that nothing the command starts can get away.

It has a session and a name of its own, so it outlives a SIGKILL for its holder's process group or command line.
"""

from __future__ import annotations

import errno
import math
import os
import shutil
import signal
import socket
import sys
import traceback
from typing import NoReturn

from gpuleash.kill.stop_request import CRASHES
from gpuleash.leash import kernel
from gpuleash.leash.account import Account, program_name
from gpuleash.leash.channel import END, HURRY, Channel, Orders, Outcome, Started, readable, say
from gpuleash.leash.kernel import CATCHABLE, Inbox
from gpuleash.leash.leftovers import Leftovers, Terms
from gpuleash.leash.nameplate import LINGERING_NAME, Nameplate
from gpuleash.leash.orphans import Orphans
from gpuleash.leash.relay import SETTLE_SECONDS, STOP_REQUESTS, Relay, Warnings, Witness
from gpuleash.leash.tree import Tree
from gpuleash.model import Process, Settings, Turn
from gpuleash.node import proc
from gpuleash.node.history import History

NOTICE_SECONDS = 2.0
WARNED_POLL_SECONDS = 0.5
INTERRUPTS = (signal.SIGTERM, signal.SIGINT)


def serve(channel: Channel, orders: Orders) -> NoReturn:
    """Be the keeper. Signals must be blocked."""
    try:
        try:
            keeper = Keeper(channel, orders)
        except OSError as error:
            channel.send(Started(0, error.errno or errno.EINVAL))
        else:
            outcome = keeper.keep()
            if os.getppid() != orders.holder or not channel.send(outcome):
                for line in outcome.lines:
                    say(line)
            if outcome.lingers:
                keeper.linger()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def main() -> None:
    """The start of a keeper that has an interpreter of its own."""
    end = socket.socket(fileno=int(sys.argv[1]))
    end.set_inheritable(False)
    channel = Channel(end)
    if orders := channel.receive():
        serve(channel, orders)


class Keeper:
    def __init__(self, channel: Channel, orders: Orders) -> None:
        self._channel, self._orders = channel, orders
        self._ignored = {number for number in STOP_REQUESTS if signal.getsignal(number) == signal.SIG_IGN}
        self._asked: list[int] = []
        self._let_go = self._hurried = False
        self._had_sigterm = self._warned = False
        self._warnings = Warnings()
        self._deadline = self._notice = math.inf
        kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
        kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGCHLD)  # Only to wake up: the holder's forks keep its socket.
        group, child = os.getpgrp(), Child(orders)
        for fd in {*orders.fds} - {0, 1, 2}:
            os.close(fd)
        self._witness = Witness(orders.command, [channel.fd, *child.fds])
        self._plate = Nameplate.of_this_keeper(orders.holder)
        self._plate._replace(depth=0).put_up()
        # A group of its own would not do: the command's could then never be orphaned, which job control relies on.
        os.setsid()
        self._inbox = Inbox(CATCHABLE)
        self._inbox.take()  # These came while it was in the holder's group, perhaps before there was a command.
        if (stat := proc.stat(child.pid)) is None:
            raise OSError(errno.ENOENT, "no /proc")
        self._command = child.pid, stat.start
        self._tree = Tree()
        self._tree.statuses = {child.pid: None, self._witness.pid: None}
        self._relay = Relay(self._command, group, self._witness)
        channel.send(Started(child.pid, child.release()))

    @property
    def _status(self) -> int | None:
        return self._tree.statuses[self._command[0]]

    def keep(self) -> Outcome:
        history, orders = History(shared=False), self._orders
        settings = Settings(grace_seconds=orders.grace, kill_wait_seconds=orders.kill_wait)
        orphans = Orphans(self._tree, history, settings, self._new_account) if orders.by_parent else None
        self._listen(0)
        while self._status is None and not self._let_go and proc.now() < self._deadline:
            if self._asked:
                self._pass_on()
            elif self._warned and self._warnings.step_is_over():
                self._warned = False
                self._start_grace()
            else:
                pauses = [orphans.look() if orphans else math.inf, WARNED_POLL_SECONDS if self._warned else math.inf]
                if self._status is None:
                    self._listen(min(self._deadline - proc.now(), *pauses))
        if orphans:
            orphans.stop()
        self._witness.catch_up()
        if self._status is None or self._status < 0 or self._asked or self._relay.heard_of(STOP_REQUESTS):
            self._pass_on()
        terms = self._terms()
        if self._tree.statuses[self._witness.pid] is None:
            self._witness.dismiss()
        self._witness.fds, self._asked = [], []
        if (self._orders.for_a_person or os.isatty(2)) and terms.grace_ends > proc.now() + 2 * NOTICE_SECONDS:
            self._notice = proc.now() + NOTICE_SECONDS
        account = self._account = self._new_account()
        self._leftovers = Leftovers(self._tree, terms, account, history, self._attend)
        self._leftovers.end()
        return Outcome(
            self._status, account.lines, account.free, self._hurried, bool(account.in_use), account.gpu_is_in_use
        )

    def _new_account(self) -> Account:
        return Account(program_name(self._orders.command), self._command)

    def linger(self) -> None:
        """The run has returned, and has left a daemon that another run uses. End that once its last client has gone."""
        kernel.rename(LINGERING_NAME.encode(), LINGERING_NAME.encode())
        null = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1, 2):  # Whoever reads the run's output would wait for these.
            os.dup2(null, fd)
        self._leftovers.linger()

    def _listen(self, seconds: float) -> None:
        readable([self._inbox.fd, *self._witness.fds, *[self._channel.fd] * (not self._let_go)], seconds)
        for mail in self._inbox.take():
            self._relay.keeper_heard[mail.number] = proc.now()
            self._warnings.hear(mail, for_holder=False)
        self._witness.listen()
        requests = self._channel.requests()
        self._let_go |= requests is None or END in requests or os.getppid() != self._orders.holder
        self._hurried |= HURRY in (requests or ())
        for mail in requests or ():
            self._warnings.hear(mail, for_holder=True)
            if mail not in (END, HURRY) and mail.number not in self._asked:
                self._asked.append(mail.number)
                if mail.number in {*INTERRUPTS} - self._ignored:
                    self._plate.put_up()
        self._tree.reap()

    def _pass_on(self) -> None:
        """Wait for whatever else the sender has in mind, and then pass on what the command has not had."""
        due, settled = list(self._asked), proc.now() + SETTLE_SECONDS
        while proc.now() < settled:
            self._listen(settled - proc.now())
        self._relay.take_stock()
        for number in due:
            self._asked.remove(number)
            alone = self._relay.pass_on(number, alive=self._status is None)
            self._had_sigterm |= number == signal.SIGTERM
            warning = self._warnings.explain(number)
            # Ctrl-C, which goes to the whole group, is the command's business: a REPL or a debugger lives on.
            if number not in self._ignored and (number == signal.SIGTERM or (number == signal.SIGINT and alone)):
                if warning:
                    self._warned = True
                else:
                    self._start_grace()

    def _start_grace(self) -> None:
        self._deadline = min(self._deadline, proc.now() + self._orders.grace)

    def _terms(self) -> Terms:
        relay, grace, status = self._relay, self._orders.grace, self._status or 0
        told = relay.was_told(INTERRUPTS, within=grace)
        none_told = not told and (self._let_go or -status in relay.fatal)
        # A shell reports its child's death by signal N as 128 + N.
        gentle = (
            none_told or relay.was_told(STOP_REQUESTS, within=grace) or bool({-status, status - 128} & {*STOP_REQUESTS})
        )
        command_had = self._had_sigterm or relay.was_told((signal.SIGTERM,), within=grace)
        all_had = relay.all_had_sigterm if told else -math.inf

        def untold(process: Process) -> bool:
            if none_told or relay.was_left_out(process.pid, -(self._status or 0)):
                return True
            # Once its holder has gone, it is asked to stop, unless that would only kill it as it acts on its Ctrl-C.
            return self._let_go and (process.handles_term is not False or not relay.had_ctrl_c(process.pid))

        def had_sigterm(process: Process) -> bool:
            return process.started <= all_had or (command_had and process.key == self._command)

        grace_ends = min(self._deadline, proc.now() + grace)
        failed = bool(status) and not gentle
        crashed = failed and not CRASHES.isdisjoint({-status, status - 128})
        return Terms(grace, grace_ends, self._orders.kill_wait, gentle, untold, had_sigterm, failed, crashed)

    def _attend(self, turn: Turn) -> bool:
        """While the leftovers are being ended, one more Ctrl-C cuts their grace short."""
        self._listen(0)
        self._hurried |= signal.SIGINT in {*self._asked} - self._ignored and not self._relay.is_echo(signal.SIGINT)
        self._asked.clear()
        if turn.awaited and proc.now() > self._notice and not self._hurried and os.getppid() == self._orders.holder:
            self._notice = math.inf
            say(self._account.waiting_for(turn) + (" Ctrl-C ends it now." if os.isatty(2) else ""))
        return self._hurried


class Child:
    """The command, as its holder would have started it: same process group, terminal, fds and ignored signals.

    It is forked at once, with signals blocked, and runs nothing until `release`.
    """

    def __init__(self, orders: Orders) -> None:
        gate, self._opener = os.pipe()
        self._verdict, failure = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(self._opener)
                kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGTERM)
                if os.read(gate, 1):
                    become(orders)
            except OSError as error:
                os.write(failure, bytes([error.errno or errno.EINVAL]))
            finally:
                os._exit(127)
        self.fds = [gate, self._opener, self._verdict]
        os.close(failure)

    def release(self) -> int:
        """Returns the errno of the exec, or 0."""
        os.write(self._opener, b".")
        failure = os.read(self._verdict, 1)
        for fd in self.fds:
            os.close(fd)
        return failure[0] if failure else 0


def become(orders: Orders) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these two for itself.
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, orders.mask)
    program, *arguments = orders.command
    if not program:
        raise OSError(errno.ENOENT, "")
    try:
        os.execvpe(program, orders.command, orders.environment)
    except OSError as error:
        path = os.fsdecode(orders.environment.get(b"PATH", os.defpath))
        script = shutil.which(os.fsdecode(program), path=path) if error.errno == errno.ENOEXEC else None
        if script is None or _is_binary(script):
            raise
        shell = b"/bin/sh"  # What runs a script that has no `#!`.
        os.execve(shell, [shell, os.fsencode(script), *arguments], orders.environment)


def _is_binary(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" in file.readline(256)
