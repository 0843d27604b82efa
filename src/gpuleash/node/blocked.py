"""What a process's sleeping threads wait for: which pipe, or a lock."""

from __future__ import annotations

import os

from gpuleash.node import proc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuleash.node.fds import Table

READ, WRITE, FUTEX = "read", "write", "futex"
CALLS = {  # The numbers of read, readv, write, writev and futex.
    "x86_64": {0: READ, 19: READ, 1: WRITE, 20: WRITE, 202: FUTEX},
    "aarch64": {63: READ, 65: READ, 64: WRITE, 66: WRITE, 98: FUTEX},
    "ppc64le": {3: READ, 145: READ, 4: WRITE, 146: WRITE, 221: FUTEX},
}.get(os.uname().machine, {})


class Wait:
    """What one sleeping thread waits for. The pipes are inodes."""

    def __init__(self, folder: int, thread: str, table: Table) -> None:
        self.reading: frozenset[int] = frozenset()
        self.writing: frozenset[int] = frozenset()
        call = _call(folder, thread)
        kind, fd = (CALLS.get(call[0]), call[1]) if call else (None, -1)
        self.lock = kind == FUTEX
        if kind == READ and fd in table.reads:
            self.reading = frozenset({table.reads[fd]})
        elif kind == WRITE and fd in table.writes:
            self.writing = frozenset({table.writes[fd]})
        elif kind is None:
            wchan = _read(folder, thread, "wchan").strip()
            self.lock = b"futex" in wchan  # After a stop, a wait with a timeout goes on as restart_syscall.
            # To Linux 5.4, readers and writers both sleep in pipe_wait.
            if call is None and wchan.endswith((b"pipe_read", b"pipe_wait")):
                self.reading = frozenset(table.reads.values())
            if call is None and wchan.endswith((b"pipe_write", b"pipe_wait")):
                self.writing = frozenset(table.writes.values())

    @property
    def is_blocked(self) -> bool:
        return bool(self.reading or self.writing or self.lock)


def _call(folder: int, thread: str) -> tuple[int, int] | None:
    """The system call's number and first argument, or None where /proc does not say: `1 0x5 0x7f3a9c 0x10000 ...`"""
    words = _read(folder, thread, "syscall").split() if CALLS else []
    if words == [b"running"]:
        return -1, -1
    try:
        return int(words[0]), int(words[1], 16) & 0xFFFFFFFF
    except (IndexError, ValueError):
        return None


def _read(folder: int, thread: str, name: str) -> bytes:
    """Yama denies `syscall` to all but root and a process's ancestors, and gVisor has neither file."""
    try:
        return proc.read(f"task/{thread}/{name}", folder) or b""
    except OSError:
        return b""
