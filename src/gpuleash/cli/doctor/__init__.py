"""The checks of `gpuleash doctor`. Each takes a `NodeSetup` and yields findings. Only the proof changes anything."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Iterator
from typing import NamedTuple

from gpuleash.report import tables

OK, WARNING, ERROR = "ok", "warning", "error"
PROVE = "run `gpuleash doctor --prove`"
RECONFIGURE = "then run `scontrol reconfigure`"


class Finding(NamedTuple):
    level: str
    message: str
    fix: str | None = None


Findings = Iterator[Finding]


def ok(message: str) -> Finding:
    return Finding(OK, message)


def warning(message: str, fix: str) -> Finding:
    """gpuleash works, but less well than it could."""
    return Finding(WARNING, message, fix)


def error(message: str, fix: str) -> Finding:
    """Leaks would stay, a job or a node would suffer, or a user could run code as root."""
    return Finding(ERROR, message, fix)


def ago(moment: float) -> str:
    """`moment` is in Unix time."""
    return f"{tables.duration(max(0, int(time.time() - moment)))} ago"


def is_full(directory: str) -> bool:
    """Of blocks or of inodes. A filesystem with no limit counts none at all."""
    disk = os.statvfs(directory)
    return bool((disk.f_blocks and not disk.f_bfree) or (disk.f_files and not disk.f_ffree))


def tighten(path: str) -> str:
    """The fix for a path that a user can write."""
    return f"chown root {shlex.quote(path)} && chmod go-w {shlex.quote(path)}, or move what is there elsewhere"
