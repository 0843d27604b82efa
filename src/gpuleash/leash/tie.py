"""Make this process die when the one that started it does.

PR_SET_PDEATHSIG is not enough. It fires when the *thread* that forked exits, it knows only the direct parent, and
torch.multiprocessing.spawn overwrites it. So a thread waits for the owner. That thread needs the GIL to act, so the
kernel is asked too, wherever it cannot fire early.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import select
import signal
import time
from collections.abc import Callable
from typing import NoReturn

from gpuleash.leash import kernel
from gpuleash.node import proc

POLL_SECONDS = 0.5  # Without pidfds.

_graces: dict[tuple[int, int], float] = {}  # By this process and its owner. A fork inherits the dict, and no tie.


def tie(owner: int, role: str, grace: float = 0.0) -> None:
    """`owner` is the pid of a process that started this one, and `role` what a message calls it."""
    me, parent = os.getpid(), os.getppid()
    if parent == 0 or _graces.get((me, owner), grace + 1) <= grace:  # 0: the parent is in another PID namespace.
        return
    _graces[me, owner] = grace
    pidfd = _open(owner)
    lives: Callable[[], bool] = (lambda: os.getppid() == owner) if parent == owner else _elder(owner)
    # The setting belongs to the calling thread, and `children` lists those of the owner's first thread.
    if not grace and _thread.get_native_id() == me and me in proc.children(owner):
        with contextlib.suppress(OSError):
            kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGKILL)
    if not lives():
        give_up(f"its {role}, pid {owner}, has already ended")
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # The thread must take no signals.
    try:
        _thread.start_new_thread(_watch, (pidfd, lives, grace))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def give_up(why: str) -> NoReturn:
    """Exit with one line, unless stderr is a full pipe that nobody will read again."""
    with contextlib.suppress(OSError):
        if select.select([], [2], [], 1)[1]:
            os.write(2, f"gpuleash: pid {os.getpid()} exits, because {why}.\n".encode())
    os._exit(1)


def _open(pid: int) -> int | None:
    try:
        return os.pidfd_open(pid)
    except (OSError, AttributeError):
        return None


def _elder(pid: int) -> Callable[[], bool]:
    """A test of whether it lives. A process that took over its pid would be younger than this one."""
    mine, its = proc.stat(os.getpid()), proc.stat(pid)
    if mine is None:
        raise OSError("gpuleash needs /proc to be mounted")
    start = its.start if its and its.start <= mine.start else -1
    return lambda: proc.is_alive(pid, start)


def _watch(pidfd: int | None, lives: Callable[[], bool], grace: float) -> None:
    if pidfd is not None:
        waiting = select.poll()
        waiting.register(pidfd, select.POLLIN)
        waiting.poll()
    while True:  # The program may have closed the pidfd, so waking proves nothing.
        with contextlib.suppress(OSError):
            if not lives():
                break
        time.sleep(POLL_SECONDS)
    if grace:
        time.sleep(grace)
    os.kill(os.getpid(), signal.SIGKILL)
