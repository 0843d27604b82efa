"""Ties: a worker dies with its rank, and a rank with its launcher.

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
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from gpuleash.leash import kernel
from gpuleash.leash.channel import check_seconds
from gpuleash.node import proc

_covering = False

ADOPTERS = ("systemd", "init", "tini", "docker-init", "dumb-init")
TORCHRUN = "TORCHELASTIC_RUN_ID"

_NOHUP_AT_IMPORT = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN  # A framework may install a handler later.

POLL_SECONDS = 0.5  # Without pidfds.

_graces: dict[tuple[int, int], float] = {}  # By this process and its owner. A fork inherits the dict, and no tie.

PARENT_AT_IMPORT = os.getppid()
# Only a shell with job control gives a command a process group of its own, and itself ignores the terminal's stops.
_TYPED_AT_IMPORT = kernel.ignores(PARENT_AT_IMPORT, signal.SIGTSTP) and not kernel.shares_our_group(PARENT_AT_IMPORT)

_forking: tuple[int, object] | None = None
_forked: tuple[int, object] | None = None


def worker_init(then: Callable[[int], object] | None = None) -> Callable[[int], None]:
    """A `worker_init_fn` that gets each worker SIGKILLed when its rank ends, and then calls `then`.

    It can be pickled if `then` can. Any `worker_init_fn` turns off Lightning's seeding of workers, so that all ranks
    draw the same augmentations. `tie_workers` does not.
    """
    if then is not None and not callable(then):
        raise TypeError(f"worker_init takes your own init function, not {then!r}. Write worker_init_fn=worker_init()")
    return _WorkerInit(then)


def tie_workers() -> None:
    """From now on, whatever os.fork or multiprocessing starts is SIGKILLed when the process that started it ends.

    That holds for their children too, and for every start method. Calling it again changes nothing.
    """
    global _covering
    if _covering:
        return
    import multiprocessing

    _covering = True
    os.register_at_fork(after_in_child=_tie_to_forker)
    # spawn and forkserver run no hook of ours. But each Process copies this dict, and its child unpickles it.
    vars(multiprocessing.current_process())["_config"]["gpuleash"] = _Passenger()


class _WorkerInit:
    def __init__(self, then: Callable[[int], object] | None) -> None:
        self._then = then

    def __call__(self, worker_id: int) -> None:
        if rank := _starter():
            _tie(rank, "rank")
        if self._then is not None:
            self._then(worker_id)


class _Passenger:
    def __reduce__(self) -> tuple[Callable[[int], _Passenger], tuple[int]]:
        return _arrive, (os.getpid(),)


def _arrive(rank: int) -> _Passenger:
    if rank != os.getpid():
        _tie(rank, "rank")
        tie_workers()
    return _Passenger()


def _tie_to_forker() -> None:
    if rank := _forker():
        _tie(rank, "rank")


def tie_to_launcher(grace: float = 0) -> bool:
    """Get this process SIGKILLed `grace` seconds after the one that started it ends.

    Give a grace if it saves on SIGTERM: scancel kills a batch script at once, and with none this process goes too.
    Returns False, and does nothing, under nohup, if it was typed into an interactive shell, which is no launcher, or
    where the launcher is outside this PID namespace.
    If the launcher is known to have ended already, this process exits with status 1.
    """
    grace = check_seconds("grace", grace)
    if _NOHUP_AT_IMPORT or signal.getsignal(signal.SIGHUP) == signal.SIG_IGN or os.getppid() == 0:
        return False
    if _TYPED_AT_IMPORT and not (_starter() or TORCHRUN in os.environ):
        return False
    launcher = _starter() or PARENT_AT_IMPORT
    if TORCHRUN in os.environ and _is_adopter(launcher):
        _give_up("the torchrun that started it has already ended")
    _tie(launcher, "launcher", grace)
    return True


def _is_adopter(pid: int) -> bool:
    """Nothing records who an orphan's parent was. But an init is no torchrun, unless torchrun started that too."""
    try:
        parent = proc.process(pid)
    except PermissionError:
        return False
    if parent is None or parent.name not in ADOPTERS:
        return False
    try:
        return f"{TORCHRUN}=".encode() not in (proc.read(f"/proc/{pid}/environ", whole=True) or b"")
    except PermissionError:
        return True


def _tie(owner: int, role: str, grace: float = 0.0) -> None:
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
        _give_up(f"its {role}, pid {owner}, has already ended")
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # The thread must take no signals.
    try:
        _thread.start_new_thread(_watch, (pidfd, lives, grace))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _give_up(why: str) -> NoReturn:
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


def _forker() -> int | None:
    """The process that forked this one, if that was after this module was imported."""
    return _forked[0] if _forked else None


def _starter() -> int | None:
    """The process that started this one through multiprocessing or os.fork, if any did.

    getppid names an adopter once that one is dead, and under forkserver the server.
    """
    parent = _multiprocessing_parent()
    # A plain fork inherits multiprocessing's idea of who the parent is.
    if parent is None or (_forked and parent is _forked[1]):
        return _forker()
    return int(parent.pid)


def _multiprocessing_parent() -> Any:
    ask = getattr(sys.modules.get("multiprocessing"), "parent_process", None)
    return ask() if ask else None


def _before_fork() -> None:
    global _forking
    _forking = os.getpid(), _multiprocessing_parent()


def _in_child() -> None:
    global _forked
    _forked = _forking


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
