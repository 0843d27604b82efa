"""The holder of `gpuleash run`: it stands in for the command towards the shell, and forks a keeper."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import time

from gpuleash.kill.loop import SHORTEST_PAUSE
from gpuleash.leash import keeper, kernel
from gpuleash.leash.account import Account, program_name
from gpuleash.leash.channel import Channel, Orders, Outcome, Started, readable, say
from gpuleash.leash.leftovers import Leftovers, Terms
from gpuleash.leash.nameplate import Nameplate
from gpuleash.leash.tree import Tree
from gpuleash.node import proc
from gpuleash.node.history import History


class CannotExecute(OSError):
    """The exec of the command failed, and not something before it."""


def run(
    command: list[bytes], environment: dict[bytes, bytes], grace: float, kill_wait: float, by_parent: bool
) -> Outcome:
    """It takes over this process's signals and children for good."""
    _await_predecessors(grace + kill_wait)
    mask = kernel.block_signals()
    orders = Orders(command, environment, mask, os.getpid(), grace, kill_wait, by_parent=by_parent, for_a_person=True)
    nohup = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
    tree = Tree()
    if tree.reap():  # The shell that became this process had children, such as `> >(tee log)`.
        tree.spared = {process.key for process in tree.look()}
    if not kernel.become_subreaper():
        _run_bare(orders)
    channel, far = Channel.pair()
    if (keeper_pid := os.fork()) == 0:
        channel.close()
        keeper.serve(far, orders)
    far.close()
    mail = kernel.Inbox((kernel.RELAYED | {signal.SIGCHLD}) - nohup)
    started: Started | None = channel.receive()
    while channel.fd not in readable([channel.fd, mail.fd], None):
        channel.request(*(each for each in mail.take() if each.number != signal.SIGCHLD))
    outcome: Outcome | None = channel.receive()
    with contextlib.suppress(ChildProcessError):
        os.waitpid(keeper_pid, os.WNOHANG if outcome and outcome.lingers else 0)
    if started and started.errno:
        raise (CannotExecute if started.pid else OSError)(started.errno, os.strerror(started.errno))
    return outcome or _stand_in(tree, orders, started.pid if started else 0, mail)


def die_of(number: int) -> None:
    """A shell stops a loop only if its child really died of SIGINT. PID 1 cannot, and then this returns."""
    # The command's core file is the one to keep. A core_pattern that is a pipe pays no heed to the limit.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    kernel.prctl(kernel.PR_SET_DUMPABLE, 0)
    with contextlib.suppress(OSError, ValueError):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)


def _run_bare(orders: Orders) -> None:
    """Become the command. Its orphans will go to PID 1, where nothing says whose they are."""
    say(f"this kernel has no subreapers, so what {program_name(orders.command)} leaves behind will not be ended.")
    try:
        keeper.become(orders)
    except OSError as error:
        raise CannotExecute(error.errno, os.strerror(error.errno or 0)) from None


def _stand_in(tree: Tree, orders: Orders, pid: int, mail: kernel.Inbox) -> Outcome:
    """The keeper was killed. Its children are ours now, and the kernel has sent the command SIGTERM."""
    tree.statuses[pid] = None
    stat = proc.stat(pid)
    account = Account(program_name(orders.command), (pid, stat.start if stat else 0))
    terms = Terms(
        orders.grace,
        proc.now() + orders.grace,
        orders.kill_wait,
        gentle=True,
        had_sigterm=lambda process: process.key == account.command,
    )
    history = History(shared=False)
    Leftovers(tree, terms, account, history, lambda _: any(each.number == signal.SIGINT for each in mail.take())).end()
    lines = [f"the keeper of {program_name(orders.command)} was killed, which ends the command.", *account.lines]
    return Outcome(tree.statuses[pid], lines, account.free, hurried=False)


def _await_predecessors(seconds: float) -> None:
    """A shell or a notebook goes on as soon as it has SIGKILLed `run` or its wrapper, while the keeper still works."""
    began, notice = proc.now(), keeper.NOTICE_SECONDS
    ancestors = set(proc.ancestors(os.getpid()))  # A keeper among them is waiting for this process.
    for key in filter(None, (_predecessor(pid, ancestors) for pid in set(proc.pids()) - ancestors)):
        while proc.is_alive(*key) and proc.now() < began + seconds:
            if proc.now() > began + notice:
                notice = seconds
                say(f"waiting for pid {key[0]} to end what an earlier run, which was killed, left behind.")
            time.sleep(SHORTEST_PAUSE)


def _predecessor(pid: int, ancestors: set[int]) -> tuple[int, int] | None:
    """Its pid and start time, if it is this user's keeper, was started from here, and is no longer waited for."""
    if (plate := Nameplate.read(pid)) is None:
        return None
    with contextlib.suppress(OSError):
        stat, process = proc.stat(pid), proc.process(pid)
        if stat and process and process.uid == os.getuid():
            abandoned = process.ppid != plate.holder or len(proc.ancestors(pid)) < plate.depth
            # IPython gives each `!command` a terminal and a session of its own. Everything descends from PID 1.
            closed = plate.opener in ancestors - {1} and kernel.has_ended(plate.session)
            if abandoned and (closed or plate.session in {os.getsid(0), *ancestors}):
                return pid, stat.start
    return None
