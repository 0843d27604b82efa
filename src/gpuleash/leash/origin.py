"""Which process started this one. getppid names an adopter once that one is dead, and under forkserver the server."""

from __future__ import annotations

import os
import sys
from typing import Any

PARENT_AT_IMPORT = os.getppid()

_forking: tuple[int, object] | None = None
_forked: tuple[int, object] | None = None


def forker() -> int | None:
    """The process that forked this one, if that was after this module was imported."""
    return _forked[0] if _forked else None


def starter() -> int | None:
    """The process that started this one through multiprocessing or os.fork, if any did."""
    parent = _multiprocessing_parent()
    # A plain fork inherits multiprocessing's idea of who the parent is.
    if parent is None or (_forked and parent is _forked[1]):
        return forker()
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
