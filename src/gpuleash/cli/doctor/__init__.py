"""The checks of `gpuleash doctor`. Each takes a `Patient` and yields findings, and none changes anything."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from typing import NamedTuple

OK, WARNING, ERROR = "ok", "warning", "error"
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


def tighten(path: str) -> str:
    """The fix for a path that a user can write."""
    return f"chown root {shlex.quote(path)} && chmod go-w {shlex.quote(path)}, or move what is there elsewhere"
