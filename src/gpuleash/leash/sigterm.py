"""One SIGTERM handler for all the main thread's open `launch` blocks, in front of the handler that was there."""

from __future__ import annotations

import os
import signal
import threading
from types import FrameType
from typing import Any, Protocol


class Block(Protocol):
    def _let_go(self) -> None: ...
    def _collect(self, seconds: float | None) -> bool: ...


_open: list[Block] = []


class _Handler:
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


def enter(block: Block) -> None:
    """Only the main thread can set a handler. Without one, the keeper acts when this process is gone."""
    if not _in_main_thread():
        return
    _open.append(block)
    earlier = signal.getsignal(signal.SIGTERM)
    # None is a handler that C code set, which could be neither called nor put back.
    if earlier not in (None, signal.SIG_IGN) and not isinstance(earlier, _Handler):
        signal.signal(signal.SIGTERM, _Handler(earlier))


def leave(block: Block) -> None:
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
