"""What a sleeping thread waits for. Its state does not say: a wait for FUSE looks like a wait for nothing."""

from __future__ import annotations

import os

from gpuleash.node import proc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuleash.node.fds import Table

READ, WRITE = "read", "write"  # Of a pipe.
LOCK = "lock"  # A futex, with no timeout.
SLEEP = "sleep"  # A time.
EVENT = "event"  # Whatever comes next: input, a client, a child's end or a signal.
WORK = "work"  # Anything else, such as a file server.
UNKNOWN = "unknown"

FUTEX, SELECT, RESTARTED = "futex", "select", "restarted"  # Calls whose kind takes a closer look.
# Each call's kind, and its numbers on x86_64, aarch64 and ppc64le.
CALLS = [
    (READ, (0, 19), (63, 65), (3, 145)),  # read, readv
    (WRITE, (1, 20), (64, 66), (4, 146)),  # write, writev
    (FUTEX, (202,), (98,), (221,)),
    (SLEEP, (35, 230), (101, 115), (162, 248)),  # nanosleep, clock_nanosleep
    (SELECT, (23, 270), (72,), (142, 280)),  # select, pselect6
    (RESTARTED, (219,), (128,), (0,)),  # restart_syscall
    (EVENT, (7, 271), (73,), (167, 281)),  # poll, ppoll
    (EVENT, (232, 281, 441), (22, 441), (238, 303, 441)),  # epoll_wait, epoll_pwait, epoll_pwait2
    (EVENT, (61, 247), (260, 95), (7, 114, 272)),  # waitpid, wait4, waitid
    (EVENT, (43, 288), (202, 242), (330, 344)),  # accept, accept4
    (EVENT, (45, 47, 299), (207, 212, 243), (336, 337, 342, 343)),  # recv, recvfrom, recvmsg, recvmmsg
    (EVENT, (34, 128, 130), (133, 137), (29, 176, 178)),  # pause, rt_sigtimedwait, rt_sigsuspend
]
COLUMN = {"x86_64": 0, "aarch64": 1, "ppc64le": 2}.get(os.uname().machine)
KINDS = {} if COLUMN is None else {number: kind for kind, *numbers in CALLS for number in numbers[COLUMN]}
# By a part of the name of the kernel's function, for where the call cannot be read.
WCHANS = {
    SLEEP: (b"nanosleep",),
    LOCK: (b"futex",),
    EVENT: (
        b"poll",
        b"select",
        b"do_wait",
        b"accept",
        b"more_packets",
        b"unix_stream",
        b"sk_wait_data",
        b"sig",
        b"pause",
    ),
}


class Wait:
    """What one sleeping thread waits for. The pipes are inodes."""

    def __init__(self, folder: int, thread: str, table: Table) -> None:
        self._folder, self._thread, self._table = folder, thread, table
        self.reading: frozenset[int] = frozenset()
        self.writing: frozenset[int] = frozenset()
        call = self._read("syscall").split() if KINDS else []
        self.kind = self._by_call(call) if call else self._by_wchan()

    def _by_call(self, call: list[bytes]) -> str:
        """`1 0x5 0x7f3a9c 0x10000 ...` is the call's number and its arguments. `-1 ...` is a wait for a page."""
        if call == [b"running"]:  # It has just woken, and its CPU time will tell.
            return EVENT
        kind, arguments = KINDS.get(int(call[0]), WORK), [int(word, 16) for word in call[1:5]]
        if kind == FUTEX:
            return SLEEP if arguments[3] else LOCK
        if kind == SELECT:  # Before 3.11, Python sleeps in a select of no fds.
            return EVENT if arguments[0] else SLEEP
        if kind == RESTARTED:  # After a stop, a wait with a timeout goes on under this name.
            return EVENT if b"poll" in self._read("wchan") else SLEEP
        return self._by_fd(kind, arguments[0] & 0xFFFFFFFF) if kind in (READ, WRITE) else kind

    def _by_fd(self, kind: str, fd: int) -> str:
        if kind == WRITE:
            self.writing = frozenset([self._table.writes[fd]] if fd in self._table.writes else [])
            return WRITE if self.writing else WORK
        if fd in self._table.reads:
            self.reading = frozenset([self._table.reads[fd]])
            return READ
        try:
            link = os.readlink(f"task/{self._thread}/fd/{fd}", dir_fd=self._folder)
        except OSError:
            return UNKNOWN
        return EVENT if link.startswith(("socket:", "anon_inode:")) else WORK

    def _by_wchan(self) -> str:
        """It does not say which pipe. To Linux 5.4, readers and writers both sleep in pipe_wait."""
        wchan = self._read("wchan").strip()
        if wchan.endswith((b"pipe_read", b"pipe_wait")):
            self.reading = frozenset(self._table.reads.values())
        if wchan.endswith((b"pipe_write", b"pipe_wait")):
            self.writing = frozenset(self._table.writes.values())
        if self.reading or self.writing:
            return WRITE if self.writing else READ
        return next((kind for kind, parts in WCHANS.items() if any(part in wchan for part in parts)), UNKNOWN)

    def _read(self, name: str) -> bytes:
        """Yama denies `syscall` to all but root and a process's ancestors, and gVisor has neither file."""
        try:
            return proc.read(f"task/{self._thread}/{name}", self._folder) or b""
        except OSError:
            return b""
