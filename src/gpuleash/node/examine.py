"""The close look at one suspect. Any read here can block for ever, so callers go through `guard`."""

from __future__ import annotations

import os

from gpuleash.node import proc
from gpuleash.node.gpus import MOST_FDS, Devices, TooMuch
from gpuleash.node.proc import GONE, Process
from gpuleash.text import decode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

MOST_ENVIRON_BYTES = 8 << 20  # Above the most that exec accepts.


def parse_environ(process: Process, raw: bytes) -> None:
    def value(name: bytes) -> bytes:
        at = raw.find(b"\0" + name + b"=")
        return raw[at + len(name) + 2 : at + 4096].partition(b"\0")[0] if at >= 0 else b""

    def number(digits: bytes) -> int | None:
        return int(digits) if digits.isdigit() and len(digits) <= 10 and 0 < int(digits) < 1 << 32 else None

    raw = b"\0" + raw
    process.job, process.job_uid = number(value(b"SLURM_JOB_ID")), number(value(b"SLURM_JOB_UID"))
    process.cluster = decode(value(b"SLURM_CLUSTER_NAME")) or None
    # TMUX=/tmp/tmux-1000/default,4242,0 and STY=4242.pts-0.node1
    tmux = b"".join(value(b"TMUX").split(b",")[-2:-1])
    process.multiplexer = number(tmux) or number(value(b"STY").partition(b".")[0])


def examine(process: Process, devices: Devices, environ: bool, live_jobs: frozenset[int] = frozenset()) -> None:
    """Fill in the process, the safest reads first. The fds of a process of `live_jobs` are left unread.

    One that has ended meanwhile is left with no start time.
    """
    try:
        folder = os.open(f"/proc/{process.pid}", os.O_RDONLY | os.O_DIRECTORY)
    except GONE:
        return
    try:
        # Reads through `folder` fail once the process is gone, so all of this is about one process, even if
        # the pid has been reused since the scan.
        stat, status, limits = (proc.read(name, folder) for name in ("stat", "status", "limits"))
        if not (stat and status and limits) or proc.parse_status(process.pid, status).uid != process.uid:
            return
        facts = proc.Stat(stat)
        if facts.dead:
            return
        process.mark, process.name = proc.parse_mark(limits), facts.name
        process.terminal, process.may_save, process.start = facts.terminal, facts.may_save, facts.start
        try:
            _read_private(process, folder, devices, environ, live_jobs)
        except PermissionError:
            if not _as_owner(process, lambda: _read_private(process, folder, devices, environ, live_jobs)):
                process.unseen = "permission denied"
        # An exiting process drops its memory first, after which /proc shows nothing of it, or denies it.
        if not process.devices and _all_exiting(folder):
            process.exiting, process.unseen = True, ""
    except GONE:
        process.start = None
    except TooMuch as limit:
        process.unseen = f"it has {limit}"
    except (OSError, ValueError) as error:
        process.unseen = str(error)
    finally:
        os.close(folder)


def _threads(folder: int) -> list[str]:
    directory = os.open("task", os.O_RDONLY | os.O_DIRECTORY, dir_fd=folder)
    try:
        return os.listdir(directory)
    finally:
        os.close(directory)


def _all_exiting(folder: int) -> bool:
    stats = (proc.read(f"task/{thread}/stat", folder) for thread in _threads(folder))
    return all(raw is None or proc.Stat(raw).flags & proc.PF_EXITING for raw in stats)


def _read_private(process: Process, folder: int, devices: Devices, environ: bool, live_jobs: frozenset[int]) -> None:
    """What needs ptrace rights. A first thread that has ended shows none of it, and the others all of it."""
    threads = _threads(folder)
    for thread in threads[process.zombie :]:
        try:
            program = os.readlink(f"task/{thread}/exe", dir_fd=folder)
        except GONE:
            continue
        process.program = program.removesuffix(" (deleted)")
        break
    else:
        return
    if environ:
        with open(os.open(f"task/{thread}/environ", os.O_RDONLY, dir_fd=folder), "rb") as file:
            raw = file.read(MOST_ENVIRON_BYTES + 1)
        if len(raw) > MOST_ENVIRON_BYTES:
            raise TooMuch(f"more than {MOST_ENVIRON_BYTES >> 20} MiB of environment")
        parse_environ(process, raw)
        if process.job in live_jobs:
            return
    found: set[str] = set()
    allowance = MOST_FDS
    try:
        for other in threads[process.zombie :]:  # A thread can have an fd table of its own.
            try:
                allowance -= devices.in_fds(folder, other, found, allowance)
            except GONE:
                continue
            if found:
                return
        devices.in_maps(folder, thread, found)
    finally:
        process.devices = frozenset(found)


def _as_owner(process: Process, read: Callable[[], None]) -> bool:
    """Root without CAP_SYS_PTRACE, as in a container, can still look with the owner's filesystem ids."""
    if os.geteuid() != 0:
        return False
    import ctypes

    libc = ctypes.CDLL(None)
    libc.setfsgid(process.gid)  # These two change only the calling thread.
    libc.setfsuid(process.uid)
    try:
        read()
    except PermissionError:
        return False
    finally:
        libc.setfsuid(0)
        libc.setfsgid(os.getegid())
    return True
