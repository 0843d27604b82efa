"""`launch`: a command whose whole tree ends with the `with` block around it."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import IO, Any, Union

import gpuleash
from gpuleash.leash import kernel
from gpuleash.leash.channel import END, HURRY, Channel, Orders, Outcome, choose_waits, readable, say

Path = Union[str, bytes, "os.PathLike[str]", "os.PathLike[bytes]"]
File = Union[int, IO[Any], None]

POLL_SECONDS = 0.2
REAP_SECONDS = 5.0
PACKAGE_HOME = os.path.dirname(os.path.dirname(os.path.abspath(gpuleash.__file__)))
# A fork would not do for a keeper: it would hold this process's GPU, and its memory.
KEEPER = """import sys
sys.path[:] = [*filter(None, sys.path), sys.argv.pop(1)]
from gpuleash.leash.keeper import main
main()"""

_open: list[Launched] = []


def launch(
    command: Sequence[Path],
    *,
    grace: float | None = None,
    kill_wait: float | None = None,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: File = None,
    stdout: File = None,
    stderr: File = None,
    text: bool = False,
    pass_fds: Sequence[int] = (),
) -> Launched:
    """Start a command, for use in a `with` block. Leaving the block ends everything that the command started.

    The tree has `grace` seconds to finish before SIGKILL, and then `kill_wait` to release its GPUs. They default
    to the node's GraceSeconds (or Slurm's KillWait, and at least 30) and KillWaitSeconds (or 60).

    The other arguments, and the errors for a command that cannot be run, are those of subprocess.Popen.
    """
    if isinstance(command, (str, bytes, os.PathLike)):
        raise TypeError(f"launch takes a list of arguments, such as ['python', 'train.py'], not {command!r}")
    arguments = [os.fsencode(argument) for argument in command]
    if not arguments:
        raise ValueError("launch needs a command, and the list is empty")
    environment = {
        os.fsencode(name): os.fsencode(value) for name, value in (os.environ if env is None else env).items()
    }
    for name, value in environment.items():
        if not name or b"=" in name or b"\0" in name + value:
            raise ValueError(f"{os.fsdecode(name)!r} cannot be put in an environment")
    waits = choose_waits(grace, kill_wait)
    options = {"cwd": cwd, "stdin": stdin, "stdout": stdout, "stderr": stderr, "text": text}
    return Launched(Orders(arguments, environment, [], os.getpid(), *waits, tuple(pass_fds)), options)


class Launched:
    """What `launch` returns. `pid`, `stdin`, `stdout` and `stderr` are the command's, as in subprocess.Popen."""

    pid: int
    stdin: IO[Any] | None
    stdout: IO[Any] | None
    stderr: IO[Any] | None

    def __init__(self, orders: Orders, options: dict[str, Any]) -> None:
        self.args = [os.fsdecode(argument) for argument in orders.command]
        self._holder = orders.holder
        self._outcome: Outcome | None = None
        self._channel, far = _pair_above_stdio()
        flags = "-S" if "PYTHONHOME" in os.environ else "-IS"
        # The command is on the keeper's command line only to make room for the witness's title.
        keeper = [sys.executable, flags, "-c", KEEPER, PACKAGE_HOME, str(far.fd), *self.args]
        with contextlib.ExitStack() as undo:
            undo.callback(self._channel.close)
            mask = kernel.block_signals()
            try:
                self._keeper = subprocess.Popen(keeper, pass_fds=[far.fd, *orders.fds], **options)
            finally:
                far.close()
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            self.stdin, self.stdout, self.stderr = self._keeper.stdin, self._keeper.stdout, self._keeper.stderr
            undo.push(self._keeper)
            undo.callback(self._channel.close)
            undo.callback(self._let_go)
            self._channel.send(orders._replace(mask=mask))
            if (started := self._channel.receive()) is None:
                raise ChildProcessError(f"the keeper for {self.args[0]!r} did not start under {sys.executable!r}")
            if started.errno:
                raise OSError(started.errno, os.strerror(started.errno), *self.args[: bool(started.pid)])
            self.pid = started.pid
            undo.pop_all()

    @property
    def returncode(self) -> int | None:
        """The command's status, or minus the signal that killed it. None while any of its tree is being waited for."""
        return self._outcome.status if self._collect(0) and self._outcome else None

    @property
    def gpu_free(self) -> bool:
        """Whether the tree has ended, and nothing is left of it that may hold a GPU."""
        return (
            self._collect(0) and self._outcome is not None and self._outcome.free and not self._outcome.daemon_has_gpu
        )

    def wait(self, timeout: float | None = None) -> int:
        """Wait for the command to end, and for what it left to be ended. Returns `returncode`."""
        if os.getpid() != self._holder:
            raise ChildProcessError(f"only the process that launched {self.args[0]!r} can wait for it")
        if not self._collect(timeout):
            raise subprocess.TimeoutExpired(self.args, timeout or 0)
        if (status := self.returncode) is None:
            raise ChildProcessError(f"{self.args[0]!r}, pid {self.pid}, could not be followed to its end")
        return status

    def send_signal(self, number: int) -> None:
        """Signal the command alone. Once it has ended, this does nothing."""
        if number not in signal.valid_signals():
            raise ValueError(f"{number!r} is not a signal")
        if os.getpid() == self._holder:
            self._channel.request(kernel.Mail(number))

    def end(self) -> None:
        """End the whole tree, and return once it is gone. A Ctrl-C meanwhile cuts the grace short."""
        try:
            self._let_go()
            self._collect(None)
        except KeyboardInterrupt:
            self._channel.request(END, HURRY)
            self._collect(None)
            raise

    def __enter__(self) -> Launched:
        _enter(self)
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self.end()
        finally:
            _leave(self)
            for stream in (self.stdin, self.stdout, self.stderr):
                if stream and self._outcome and self._outcome.free:  # Or a close could wait for a reader.
                    with contextlib.suppress(OSError):
                        stream.close()

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # It may be half made, or the interpreter half gone.
            self._let_go()
            self._channel.close()

    def _let_go(self) -> None:
        if os.getpid() == self._holder:
            self._channel.request(END)

    def _await_keeper(self, seconds: float | None) -> bool:
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        # A fork of ours may have caught the keeper's end of the socket, and then its death does not show there.
        while self._outcome is None and self._keeper.poll() is None:
            if readable([self._channel.fd], min(deadline - time.monotonic(), POLL_SECONDS)):
                break
            if time.monotonic() >= deadline:
                return False
        return True

    def _collect(self, seconds: float | None) -> bool:
        """It waits for no lock, because a signal handler may call it in the middle of another call."""
        if os.getpid() != self._holder or not self._await_keeper(seconds):
            return self._outcome is not None
        lost = f"the keeper of {self.args[0]!r} was killed. The command got SIGTERM, and what it started may live on."
        outcome = self._channel.peek() or Outcome(None, [lost], free=False, hurried=False)
        if self._outcome is None:
            self._outcome = outcome
            for line in outcome.lines:
                say(line)
            self._channel.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._keeper.wait(0 if outcome.lingers else REAP_SECONDS)
        return True


def _pair_above_stdio() -> tuple[Channel, Channel]:
    """Where stdin or stdout is closed, the keeper's end would land there, and be overwritten or written to."""
    with contextlib.ExitStack() as fillers:
        for _ in range(3):
            fillers.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        return Channel.pair()


class _Handler:
    """One SIGTERM handler for all the main thread's open `launch` blocks, in front of the handler that was there."""

    def __init__(self, earlier: Any) -> None:
        self.earlier = earlier

    def __call__(self, number: int, frame: FrameType | None) -> None:
        blocks = list(_open)
        for block in blocks:
            block._let_go()
        if callable(self.earlier):
            self.earlier(number, frame)
            return
        for block in blocks:
            block._collect(None)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        raise SystemExit(128 + number)  # PID 1 cannot die of a signal of its own.


def _enter(block: Launched) -> None:
    """Only the main thread can set a handler. Without one, the keeper acts when this process is gone."""
    if not _in_main_thread():
        return
    _open.append(block)
    earlier = signal.getsignal(signal.SIGTERM)
    # None is a handler that C code set, which could be neither called nor put back.
    if earlier not in (None, signal.SIG_IGN) and not isinstance(earlier, _Handler):
        signal.signal(signal.SIGTERM, _Handler(earlier))


def _leave(block: Launched) -> None:
    """A handler that the block itself has set stays."""
    if block in _open:
        _open.remove(block)
    if not _open and _in_main_thread():
        _restore()


def _restore() -> None:
    present = signal.getsignal(signal.SIGTERM)
    if isinstance(present, _Handler):
        signal.signal(signal.SIGTERM, present.earlier)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _forget() -> None:
    """A fork holds no leash, and a Python handler would keep SIGTERM from a worker that is busy in C."""
    _open.clear()
    _restore()


os.register_at_fork(after_in_child=_forget)
