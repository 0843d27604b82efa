"""Nothing can hang a hook: its work runs in a child, and calls that may never return run in threads."""

from __future__ import annotations

import _thread
import os
import select
import time

TYPE_CHECKING = False  # Importing typing would double the cost of a clean hook.
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Sequence
    from typing import TypeVar

    Item = TypeVar("Item")

STALL_SECONDS = 0.1
MOST_THREADS = 512
BATCH = 1024  # Small reads between two reports of progress.
FIRST_SECONDS = 20.0  # To read the settings and the records, and to scan once.
SIGKILL = 9  # The signal module imports enum, which a clean hook cannot afford.


_progress: dict[int, float] = {}  # By thread: when its work last said that it is getting on.
_callers: list[Caller] = []  # In the child of `run`, its caller.


def progress() -> None:
    """For long work under `each`: it is not stuck, so its time starts again, and so does the hook's deadline."""
    _progress[_thread.get_ident()] = time.monotonic()


class TimeIsUp(Exception):
    """Work that was getting on has been stopped all the same."""


class Pace:
    """Reports the progress of work that is many small reads, and stops it at `end` unless it is only a batch long."""

    def __init__(self, end: float) -> None:
        self._end, self._count = end, 0

    def __call__(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            self._count += 1
            if self._count % BATCH == 0:
                if time.monotonic() > self._end:
                    raise TimeIsUp
                progress()
            yield item


def each(work: Callable[[Item], object], items: Sequence[Item], seconds: float) -> list[Item]:
    """Call `work` on every item, and return those for which it had neither returned nor made progress in `seconds`.

    Whenever nothing gets done for a moment, the threads double, so stuck items do not shield the rest.
    """
    waiting = list(range(len(items)))[::-1]
    begun: dict[int, float] = {}  # By thread: when it took its present item.
    done: set[int] = set()
    errors: list[BaseException] = []
    finished = _thread.allocate_lock()
    finished.acquire()
    counting = _thread.allocate_lock()

    def is_getting_on() -> bool:
        return any(_progress.get(thread, 0) > time.monotonic() - STALL_SECONDS for thread in begun)

    def serve() -> None:
        me = _thread.get_ident()
        while True:
            with counting:
                if not waiting or is_getting_on():  # Two busy threads only fight for the GIL.
                    return
                index = waiting.pop()
                begun[me] = time.monotonic()
            try:
                work(items[index])
            except BaseException as error:
                errors.append(error)
            with counting:
                del begun[me]
                _progress.pop(me, None)
                done.add(index)
                if len(done) == len(items):
                    finished.release()

    done_before = 0
    while len(done) < len(items):
        with counting:
            getting_on, threads = is_getting_on(), len(begun)
            last_sign = max((max(began, _progress.get(thread, 0)) for thread, began in begun.items()), default=None)
            if last_sign and last_sign + seconds < time.monotonic() and (not waiting or threads >= MOST_THREADS):
                waiting.clear()
                break
        if getting_on:
            for caller in _callers:
                caller.renew()
        elif done_before == len(done):
            for _ in range(min(max(threads, 1), len(waiting), MOST_THREADS - threads)):
                _thread.start_new_thread(serve, ())
        done_before = len(done)
        finished.acquire(timeout=STALL_SECONDS)
    if errors:
        raise errors[0]
    return [item for index, item in enumerate(items) if index not in done]


def finishes(work: Callable[[], object], seconds: float) -> bool:
    return not each(lambda _: work(), [None], seconds)


class Caller:
    """In the child: whoever waits for the work, and the deadline that is kept for it."""

    def __init__(self, fd: int | None = None) -> None:
        self._fd = fd
        self._allowed = FIRST_SECONDS
        self.released = False

    def allow(self, seconds: float) -> None:
        """Set the deadline to so many seconds from now."""
        self._allowed = seconds
        if self.released and self._fd is not None:
            import signal

            signal.alarm(int(seconds) + 1)  # The kernel keeps it now.
        else:
            self._say(f"allow {seconds}")

    def renew(self) -> None:
        """Start the present deadline again."""
        self.allow(self._allowed)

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
            _callers[:] = [caller]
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
