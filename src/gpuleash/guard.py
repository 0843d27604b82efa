"""Calls that may never return, made in threads that can be abandoned."""

from __future__ import annotations

import _thread
import time

TYPE_CHECKING = False  # Importing typing would double the cost of a clean hook.
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import TypeVar

    Item = TypeVar("Item")

STALL_SECONDS = 0.1
MOST_THREADS = 512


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
