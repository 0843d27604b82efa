"""Nothing can hang a hook: its work runs in a child, and calls that may never return run in threads."""

from __future__ import annotations

import _thread
import os
import select
import time

TYPE_CHECKING = False  # Importing typing would double the cost of a clean hook.
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import TypeVar

    Item = TypeVar("Item")

STALL_SECONDS = 0.1
MOST_THREADS = 512
FIRST_SECONDS = 20.0  # To read the settings and the records, and to scan once.
SIGKILL = 9  # The signal module imports enum, which a clean hook cannot afford.


def each(work: Callable[[Item], object], items: Sequence[Item], seconds: float) -> list[Item]:
    """Call `work` on every item, and return those for which it had not returned after `seconds`.

    Whenever nothing gets done for a moment, the threads double, so stuck items do not shield the rest.
    """
    waiting = list(range(len(items)))[::-1]
    begun: dict[int, float] = {}
    done: set[int] = set()
    errors: list[BaseException] = []
    finished = _thread.allocate_lock()
    finished.acquire()
    counting = _thread.allocate_lock()

    def serve() -> None:
        while True:
            with counting:
                if not waiting:
                    return
                index = waiting.pop()
                begun[index] = time.monotonic()
            try:
                work(items[index])
            except BaseException as error:
                errors.append(error)
            with counting:
                del begun[index]
                done.add(index)
                if len(done) == len(items):
                    finished.release()

    threads, progress = 0, 0
    while len(done) < len(items):
        if progress == len(done):
            for _ in range(min(max(threads, 1), len(waiting), MOST_THREADS - threads)):
                _thread.start_new_thread(serve, ())
                threads += 1
        progress = len(done)
        finished.acquire(timeout=STALL_SECONDS)
        with counting:
            overdue = bool(begun) and max(begun.values()) + seconds < time.monotonic()
            if overdue and (not waiting or threads == MOST_THREADS):
                waiting.clear()
                break
    if errors:
        raise errors[0]
    return [item for index, item in enumerate(items) if index not in done]


def finishes(work: Callable[[], object], seconds: float) -> bool:
    return not each(lambda _: work(), [None], seconds)


class Caller:
    """In the child: whoever waits for the work, and the deadline that is kept for it."""

    def __init__(self, fd: int | None = None) -> None:
        self._fd = fd
        self.released = False

    def allow(self, seconds: float) -> None:
        """Set the deadline to so many seconds from now."""
        if self.released and self._fd is not None:
            import signal

            signal.alarm(int(seconds) + 1)  # The kernel keeps it now.
        else:
            self._say(f"allow {seconds}")

    def release(self, code: int = 0) -> None:
        """Let the caller go on with this exit code, while the work goes on in the background."""
        if not self.released and self._fd is not None:
            os.setsid()  # slurmd kills a finished script's process group.
            self._say(f"exit {code}")
            self.released = True
            self.allow(FIRST_SECONDS)
        self.released = True

    def _say(self, message: str) -> None:
        try:
            if self._fd is not None and not self.released:
                os.write(self._fd, f"{message}\n".encode())
        except BrokenPipeError:
            pass


def run(work: Callable[[Caller], int]) -> int | None:
    """Return what `work` returns or releases its caller with, or None if it crashed or passed its deadline."""
    messages, to_parent = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.close(messages)
            caller = Caller(to_parent)
            caller._say(f"exit {work(caller)}")
        finally:
            os._exit(0)
    os.close(to_parent)
    deadline = time.monotonic() + FIRST_SECONDS
    try:
        while select.select([messages], [], [], max(0, deadline - time.monotonic()))[0]:
            if not (lines := os.read(messages, 1 << 16).splitlines()):
                return None
            kind, value = lines[-1].split()
            if kind == b"exit":  # Nobody waits for the child itself: a thread that is stuck would keep it.
                return int(value)
            deadline = time.monotonic() + float(value)
        os.kill(child, SIGKILL)  # It holds the pipe open, so it lives, and this is still its pid.
        return None
    except KeyboardInterrupt:
        os.kill(child, SIGKILL)
        raise
    finally:
        os.close(messages)
