"""Reading /proc. A process that is gone gives None. One that may not be read raises PermissionError."""

from __future__ import annotations

import os
import time

from gpuleash.text import decode

GONE = (FileNotFoundError, ProcessLookupError)
TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
PF_EXITING = 0x4
PF_FORKNOEXEC = 0x40
CHECKPOINT_SIGNALS = 1 << 9 | 1 << 11 | 1 << 14  # The bits of SIGUSR1, SIGUSR2 and SIGTERM.
PF_KTHREAD = 0x200000


class Process:
    """One process. The second group of fields is set only for suspects, by `examine`."""

    def __init__(self, pid: int, ppid: int, uid: int, name: str, **more: object) -> None:
        self.pid = pid
        self.ppid = ppid
        self.uid = uid  # The real uid.
        self.name = name
        vars(self).update(more)

    gid = 0
    mark = 0  # The soft RLIMIT_LOCKS, or 0 for unlimited.
    zombie = False  # Its first thread has ended. Others may live.
    threads = 1
    is_thread = False

    start: int | None = None  # Clock ticks since boot. With the pid, this is its identity.
    terminal = False
    may_save = False  # It is a program that a signal could have asked for a checkpoint.
    exiting = False  # Its fds are gone, and the kernel may still be releasing what they held.
    program: str | None = None
    devices: frozenset[str] = frozenset()
    job: int | None = None  # SLURM_JOB_ID in its environment.
    job_uid: int | None = None  # SLURM_JOB_UID.
    cluster: str | None = None
    multiplexer: int | None = None  # The tmux or screen server that its environment names.
    unseen = ""  # What could not be read, and why.

    @property
    def dead(self) -> bool:
        return self.zombie and self.threads <= 1

    @property
    def program_name(self) -> str:
        """Debian's slurmstepd is a link to slurmstepd-wlm."""
        return self.program.rpartition("/")[2].partition("-wlm")[0] if self.program else self.name

    @property
    def key(self) -> tuple[int, int]:
        return self.pid, self.start or 0

    @property
    def started(self) -> float:
        return (self.start or 0) / TICKS_PER_SECOND


class Stat:
    """/proc/PID/stat: `4242 (any ) bytes) S 1 4242 4242 0 -1 4194560 ...`"""

    def __init__(self, raw: bytes) -> None:
        head, _, tail = raw.rpartition(b")")
        fields = tail.split()
        self.name = decode(head.partition(b"(")[2])
        self.state = fields[0].decode()
        self.terminal = fields[4] != b"0"
        self.flags = int(fields[6])
        self.cpu_ticks = int(fields[11]) + int(fields[12])
        self.dead = self.state in "ZX" and int(fields[17]) <= 1
        self.start = int(fields[19])
        # A forked worker only has a copy of its trainer's handlers, and a trainer may drop its own as it saves.
        catches, detached = int(fields[31]) & CHECKPOINT_SIGNALS, fields[2] == fields[3]
        self.may_save = bool(catches or not detached) and not self.flags & PF_FORKNOEXEC


def now() -> float:
    """Seconds on the clock of process start times and of the records."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def read(path: str, dir_fd: int | None = None, whole: bool = False) -> bytes | None:
    """One read is enough for the small files. Lists come a page at a time, and need `whole`."""
    try:
        fd = os.open(path, os.O_RDONLY, dir_fd=dir_fd)
        try:
            data = more = os.read(fd, 16384)
            while whole and more:
                more = os.read(fd, 16384)
                data += more
            return data or None
        finally:
            os.close(fd)
    except GONE:
        return None


def parse_mark(limits: bytes) -> int:
    """`Max file locks            unlimited            unlimited            locks`"""
    at = limits.find(b"Max file locks")
    soft = limits[at + 14 : at + 47].strip() if at >= 0 else b""
    return int(soft) if soft.isdigit() else 0


def parse_status(pid: int, raw: bytes) -> Process:
    """The kernel escapes newlines in the name, so no name can forge a field."""

    def field(key: bytes) -> bytes:
        at = raw.index(key) + len(key)
        return raw[at : at + 32].split(None, 1)[0]

    return Process(
        pid,
        int(field(b"\nPPid:")),
        int(field(b"\nUid:")),
        decode(raw[len(b"Name:\t") : raw.index(b"\n")]),
        gid=int(field(b"\nGid:")),
        zombie=field(b"\nState:") in b"ZX",
        threads=int(field(b"\nThreads:")),
        is_thread=int(field(b"\nTgid:")) != pid,
    )


def mark_of(pid: int) -> int | None:
    limits = read(f"/proc/{pid}/limits")
    return None if limits is None else parse_mark(limits)


def process(pid: int) -> Process | None:
    """From `status`, which unlike `stat` does not wait for a process that is stuck in exec."""
    raw = read(f"/proc/{pid}/status", whole=True)
    return None if raw is None else parse_status(pid, raw)


def stat(pid: int) -> Stat | None:
    raw = read(f"/proc/{pid}/stat")
    return None if raw is None else Stat(raw)


def is_alive(pid: int, start: int) -> bool:
    found = stat(pid)
    return found is not None and found.start == start and not found.dead


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def children(pid: int) -> list[int]:
    """Some of its children: other threads' are left out, and the kernel may skip one or lack the file."""
    try:
        return list(map(int, (read(f"/proc/{pid}/task/{pid}/children", whole=True) or b"").split()))
    except OSError:
        return []


def kernel_threads() -> list[int]:
    """Inside a PID namespace there are none, and pid 2 is an ordinary process."""
    try:
        kthreadd = process(2)
        flags = stat(2) if kthreadd and kthreadd.ppid == 0 and kthreadd.uid == 0 else None
    except OSError:
        return []
    return [2, *children(2)] if flags and flags.flags & PF_KTHREAD else []


def last_pid() -> int:
    """The pid handed out last, or 0 where the kernel does not say."""
    return int((read("/proc/loadavg") or b"0").split()[-1])


def space() -> str:
    """Pids and times mean something only within one boot and one PID namespace."""
    boot = (read("/proc/sys/kernel/random/boot_id") or b"").decode().strip()
    return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"


def cpu_used(pid: int) -> int | None:
    """Nanoseconds run by all its threads. Even one context switch adds some."""
    try:
        return time.clock_gettime_ns((~pid << 3) | 2)  # What clock_getcpuclockid(3) returns.
    except OSError:
        found = stat(pid)
        return found.cpu_ticks if found else None


def is_busy(pid: int) -> bool:
    """Whether a thread waits for a CPU or a disk. A long fsync uses no CPU time."""
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except GONE:
        return False
    states = (read(f"/proc/{pid}/task/{thread}/status") or b"" for thread in threads)
    return any(b"\nState:\tR" in state or b"\nState:\tD" in state for state in states)
