"""Reading /proc. A process that is gone gives None. One that may not be read raises PermissionError."""

from __future__ import annotations

import os
import time

from gpuleash.model import Process
from gpuleash.text import decode

GONE = (FileNotFoundError, ProcessLookupError)
PF_EXITING = 0x4
PF_FORKNOEXEC = 0x40
PF_KTHREAD = 0x200000
SIGHUP_BIT, SIGTERM_BIT = 1 << 0, 1 << 14
HOST_PID_NAMESPACE = 0xEFFFFFFC  # Its inode is the same on every Linux.
READ_BYTES = 16384
UNKNOWN_ID = 65534  # Nobody: what the kernel itself shows for an id that it cannot name.

_space = ""


class Stat:
    """/proc/PID/stat: `4242 (any ) bytes) S 1 4242 4242 0 -1 4194560 ...`"""

    def __init__(self, raw: bytes) -> None:
        head, _, tail = raw.rpartition(b")")
        fields = tail.split()
        pid, _, name = head.partition(b" (")
        self.name = decode(name)
        self.state = fields[0].decode()
        self.ppid = int(fields[1])
        self.session = int(fields[3])
        self.terminal = fields[4] != b"0"
        self.flags = int(fields[6])
        self.cpu_ticks = int(fields[11]) + int(fields[12])
        self.start = int(fields[19])
        self.address_space = int(fields[20])  # Bytes.
        self.stack = int(fields[25])  # Its address, or 0 where that is not shown.
        self._pid, self._threads = int(pid), int(fields[17])

    @property
    def dead(self) -> bool:
        return self.state in "ZX" and (self._threads == 1 or _all_ended(self._pid))


def _all_ended(pid: int) -> bool:
    """For a process whose first thread has ended. A debugger keeps the others as zombies too, with nothing open."""
    try:
        names = os.listdir(f"/proc/{pid}/task")
    except GONE:
        return True
    states = (read(f"/proc/{pid}/task/{name}/status") or b"\nState:\tX" for name in names)
    return all(b"\nState:\tZ" in state or b"\nState:\tX" in state for state in states)


def now() -> float:
    """Seconds on the clock of process start times and of the records."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def read(path: str, dir_fd: int | None = None, whole: bool = False) -> bytes | None:
    """A short read is the end of most files. Lists come a page at a time, and need `whole`."""
    try:
        fd = os.open(path, os.O_RDONLY, dir_fd=dir_fd)
        try:
            pieces = [os.read(fd, READ_BYTES)]
            while len(pieces[-1]) == READ_BYTES or (whole and pieces[-1]):
                pieces.append(os.read(fd, READ_BYTES))
            return b"".join(pieces) or None
        finally:
            os.close(fd)
    except GONE:
        return None


def parse_mark(limits: bytes) -> int:
    """`Max file locks            unlimited            unlimited            locks`"""
    at = limits.find(b"Max file locks")
    soft = limits[at + 14 : at + 47].strip() if at >= 0 else b""
    return int(soft) if soft.isdigit() else 0


def parse_status(pid: int, raw: bytes, mark: int = 0) -> Process:
    """The kernel escapes newlines in the name, so no name can forge a field."""

    def field(key: bytes) -> bytes:
        """It is empty if this kernel lacks it. gVisor has no signal masks, and Linux before 4.1 no NSpid."""
        at = raw.find(key)
        words = raw[at + len(key) : at + len(key) + 32].split(None, 1) if at >= 0 else []
        return words[0] if words else b""

    zombie = field(b"\nState:") in (b"Z", b"X")
    caught, blocked = field(b"\nSigCgt:"), field(b"\nSigBlk:")
    # gVisor shows both counts, and leaves them at 0.
    switches = int(field(b"\nvoluntary_ctxt_switches:") or 0) + int(field(b"\nnonvoluntary_ctxt_switches:") or 0)
    return Process(
        pid=pid,
        ppid=int(field(b"\nPPid:") or 0),
        uid=int(field(b"\nUid:") or UNKNOWN_ID),
        name=decode(raw.partition(b"\n")[0].removeprefix(b"Name:\t")),
        gid=int(field(b"\nGid:") or UNKNOWN_ID),
        mark=mark,
        zombie=zombie,
        dead=zombie and (field(b"\nThreads:") == b"1" or _all_ended(pid)),
        is_thread=int(field(b"\nTgid:") or pid) != pid,
        contained=b"\t" in raw.partition(b"\nNSpid:\t")[2].partition(b"\n")[0],
        handles_term=bool((int(caught, 16) | int(blocked, 16)) & SIGTERM_BIT) if caught and blocked else None,
        ignores_hangup=bool(int(field(b"\nSigIgn:") or b"0", 16) & SIGHUP_BIT),
        wakes=switches if switches and not zombie else None,
    )


def _read_of(pid: int, name: str) -> bytes | None:
    """It first asks whether the pid is in use.

    The folder of a process that is being reaped blocks until the kernel has dropped an entry for each fd that it had.
    """
    try:
        os.getpgid(pid)
    except (ProcessLookupError, OverflowError):
        return None
    except PermissionError:  # A security module's answer. /proc may still give one.
        pass
    return read(f"/proc/{pid}/{name}")


def mark_of(pid: int) -> int | None:
    limits = _read_of(pid, "limits")
    return None if limits is None else parse_mark(limits)


def process(pid: int, mark: int = 0) -> Process | None:
    """From `status`, which unlike `stat` does not wait for a process that is stuck in exec."""
    raw = _read_of(pid, "status")
    return None if raw is None else parse_status(pid, raw, mark)


def groups(pid: int) -> set[int]:
    return set(map(int, (read(f"/proc/{pid}/status") or b"").partition(b"\nGroups:")[2].partition(b"\n")[0].split()))


def stat(pid: int) -> Stat | None:
    raw = _read_of(pid, "stat")
    return None if raw is None else Stat(raw)


def is_alive(pid: int, start: int) -> bool:
    found = stat(pid)
    return found is not None and found.start == start and not found.dead


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def pids_of(uids: set[int]) -> set[int]:
    found = set()
    for pid in pids():
        try:
            if os.stat(f"/proc/{pid}").st_uid in uids:
                found.add(pid)
        except OSError:
            continue
    return found


def children(pid: int) -> list[int]:
    """Some of its children: other threads' are left out, and the kernel may skip one or lack the file."""
    try:
        return list(map(int, (read(f"/proc/{pid}/task/{pid}/children", whole=True) or b"").split()))
    except OSError:
        return []


def list_of_children(pid: int) -> bytes:
    """Returns the pids of the children of all its threads, with spaces. It is empty if they cannot be read."""
    try:
        threads = os.listdir(f"/proc/{pid}/task")
        return b"".join(read(f"/proc/{pid}/task/{thread}/children", whole=True) or b"" for thread in threads)
    except OSError:
        return b""


def ancestors(pid: int) -> list[int]:
    """Returns their pids, nearest first. Under hidepid, the last is the first that is another user's."""
    found: list[int] = []
    try:
        while (one := process(pid)) and (pid := one.ppid) not in (0, *found):
            found.append(pid)
    except OSError:
        pass
    return found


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
    if text := read("/proc/sys/kernel/ns_last_pid"):
        return int(text)
    genuine = os.stat("/proc/loadavg").st_dev == os.stat("/proc").st_dev  # lxcfs gives the host's pids.
    return int((read("/proc/loadavg") or b"0").split()[-1]) if genuine else 0


def space() -> str:
    """Pids and times mean something only within one boot and one PID namespace. A process never leaves either."""
    global _space
    if not _space:
        boot = (read("/proc/sys/kernel/random/boot_id") or b"").decode().strip()
        _space = f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    return _space


def has_host_pids() -> bool:
    return os.stat("/proc/self/ns/pid").st_ino == HOST_PID_NAMESPACE


def cpu_used(pid: int) -> float | None:
    """Seconds run by all its threads. Even one context switch adds some."""
    try:
        return time.clock_gettime_ns((~pid << 3) | 2) / 1e9  # What clock_getcpuclockid(3) returns.
    except OSError:
        found = stat(pid)
        return found.cpu_ticks / os.sysconf("SC_CLK_TCK") if found else None


def adopter() -> int:
    """The pid that this process's orphans go to. No file says which ancestor is a subreaper, so it makes one."""
    answer, to_parent = os.pipe()
    if (child := os.fork()) == 0:
        try:
            parent = os.getpid()
            if os.fork() == 0:
                while os.getppid() == parent:
                    time.sleep(0.001)
                os.write(to_parent, b"%d" % os.getppid())
        finally:
            os._exit(0)
    os.close(to_parent)
    with open(answer, "rb") as file:
        os.waitpid(child, 0)
        return int(file.read() or 1)
