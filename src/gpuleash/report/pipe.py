"""A log that is a pipe, such as a pod's stdout. Others write to it too, and its reader may stop."""

from __future__ import annotations

import errno
import json
import os
import select
import stat
import time
from collections.abc import Iterable, Iterator
from typing import Any

from gpuleash.node import trust

SECONDS = 1.0  # For the reader to make room: a burst of verdicts is larger than a pipe.


def write(path: str, events: Iterable[dict[str, Any]]) -> None:
    """Each line arrives whole or not at all, since the kernel never splits a write of up to PIPE_BUF bytes."""
    fd, last = _open(path), time.monotonic() + SECONDS
    try:
        room = select.poll()
        room.register(fd, select.POLLOUT)
        for line in (line for event in events for line in _short_lines(event)):
            while not _offer(fd, line):
                if (left := last - time.monotonic()) <= 0 or not room.poll(left * 1000):
                    raise OSError(errno.EAGAIN, "the pipe is full, because its reader is not keeping up")
    finally:
        os.close(fd)


def _open(path: str) -> int:
    if any(place in ("/proc/self", "/proc/thread-self") for place, _ in trust.walk(path)):
        raise OSError(errno.EPERM, "a hook's own output goes to the job. For a pod's, use /proc/1/fd/1")
    if weak := trust.weak_point(path):
        raise OSError(errno.EPERM, f"a user can write to {weak}")
    handle = os.open(path, os.O_PATH)  # Opens nothing yet: a device may act on being opened.
    try:
        info = os.fstat(handle)
        if not stat.S_ISFIFO(info.st_mode):
            raise OSError(errno.EPERM, "it is not a plain file, a pipe or a symlink to a pipe")
        if trust.owned_by_user(info):  # Not its mode: users have no way to a pipe with no name, whatever that is.
            raise OSError(errno.EPERM, "the pipe is a user's")
        return os.open(f"/proc/self/fd/{handle}", os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:
        raise (OSError(errno.EPIPE, "nothing reads the pipe") if error.errno == errno.ENXIO else error) from None
    finally:
        os.close(handle)


def _offer(fd: int, line: bytes) -> bool:
    try:
        return bool(os.write(fd, line))
    except BlockingIOError:
        return False


def _short_lines(event: dict[str, Any]) -> Iterator[bytes]:
    """Many pids are spread over several lines. Any other long value loses its end, and the line says `cut`."""
    line = json.dumps(event, separators=(",", ":")).encode() + b"\n"
    if len(line) <= select.PIPE_BUF:
        yield line
        return
    key = max(event, key=lambda key: len(json.dumps(event[key])))
    value = event[key]
    half = len(value) // 2
    if key == "pids":
        yield from _short_lines(event | {key: value[:half]})
        yield from _short_lines(event | {key: value[half:]})
    else:
        start = dict(list(value.items())[:half]) if isinstance(value, dict) else value[:half]
        yield from _short_lines(event | {key: start, "cut": True})
