"""What Linux offers a process, and Python has no call for."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import struct
from collections.abc import Iterable
from typing import NamedTuple

from gpuleash.node import proc

PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 1, 4, 15, 36

# Looked up now: after a fork, the loader's lock may belong to a thread that no longer exists.
_libc = ctypes.CDLL(None, use_errno=True)
_prctl, _signalfd = _libc.prctl, _libc.signalfd
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]

FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP, signal.SIGSYS}
STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
OWN = {signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ}
CATCHABLE = frozenset(map(int, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP} - FAULTS))
RELAYED = CATCHABLE - STOPS - OWN  # A terminal stops the whole process group, and the command is in it.

MOST_MAIL = 512  # At one time, so that a flood of signals cannot hold up the reader's other work.
SIGINFO_BYTES = 128
SIGINFO = struct.Struct("=I4xiII")  # How a signalfd_siginfo begins: the signal, the code, and the sender's pid and uid.
SI_USER = 0
SIGSET_WORDS = 128 // ctypes.sizeof(ctypes.c_ulong)
NOBODY = -1  # As a sender: the kernel, a terminal, or one who cannot be named.
OUTSIDE_ROOT = 0  # As a sender: root, from outside this PID namespace.


class Mail(NamedTuple):
    number: int
    sender: int = NOBODY


def prctl(option: int, value: int) -> None:
    if _prctl(option, value, 0, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def become_subreaper() -> bool:
    """Returns False where the kernel has none. Older gVisors accept only what is so already: 1 for PID 1, else 0."""
    try:
        prctl(PR_SET_CHILD_SUBREAPER, 0)
        prctl(PR_SET_CHILD_SUBREAPER, 1)
    except OSError:
        return False
    return True


def rename(name: bytes, title: bytes) -> None:
    """Set what `pkill` and `pkill -f` match. The title is cut to the length of the present command line."""
    with contextlib.suppress(OSError, ValueError):
        text = ctypes.create_string_buffer(name)
        prctl(PR_SET_NAME, ctypes.addressof(text))
        first, end = map(int, (proc.read("/proc/self/stat") or b"").rpartition(b")")[2].split()[45:47])
        if 0 < first < end:
            with open("/proc/self/mem", "r+b", buffering=0) as memory:
                os.pwrite(memory.fileno(), title[: end - first - 1].ljust(end - first, b"\0"), first)


def first_environment() -> dict[bytes, bytes]:
    """The environment as this process was given it. In the C locale, Python adds LC_CTYPE to its own."""
    try:
        entries = (proc.read("/proc/self/environ", whole=True) or b"").split(b"\0")
    except OSError:
        return dict(os.environb)
    return {name: value for name, equals, value in (entry.partition(b"=") for entry in entries) if name and equals}


def catches(pid: int, number: int) -> bool:
    return _in_mask(pid, b"\nSigCgt:", number)


def ignores(pid: int, number: int) -> bool:
    return _in_mask(pid, b"\nSigIgn:", number)


def _in_mask(pid: int, field: bytes, number: int) -> bool:
    """`SigCgt:	0000000000004002`"""
    try:
        mask = (proc.read(f"/proc/{pid}/status", whole=True) or b"").partition(field)[2].split()[:1]
    except OSError:
        return False
    return bool(mask and int(mask[0], 16) >> (number - 1) & 1)


def shares_our_group(pid: int) -> bool:
    try:
        return os.getpgid(pid) == os.getpgrp()
    except OSError:
        return False


def has_ended(pid: int) -> bool:
    """It works for a process that hidepid hides."""
    with contextlib.suppress(PermissionError):
        if stat := proc.stat(pid):
            return stat.dead
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return True
    return False


def block_signals() -> list[int]:
    """Hold signals back until there is an inbox. Returns the mask that was in force."""
    return list(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)))


class Inbox:
    """Signals and their senders, for the processes that stand between a command and whoever signals it."""

    def __init__(self, numbers: Iterable[int]) -> None:
        numbers, sigset = set(numbers), (ctypes.c_ulong * SIGSET_WORDS)()
        signal.pthread_sigmask(signal.SIG_SETMASK, numbers)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Were it ignored, the kernel would drop the children's statuses.
        for number in numbers:
            _libc.sigaddset(sigset, int(number))
        self.fd: int = _signalfd(-1, sigset, os.O_NONBLOCK | os.O_CLOEXEC)
        if self.fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def take(self) -> list[Mail]:
        """Each signal gets a read of its own, because gVisor's records are shorter than Linux's."""
        mail: list[Mail] = []
        with contextlib.suppress(BlockingIOError):
            while len(mail) < MOST_MAIL:
                number, code, pid, uid = SIGINFO.unpack_from(os.read(self.fd, SIGINFO_BYTES))
                mail.append(Mail(number, _sender(code, pid, uid)))
        return mail


def _sender(code: int, pid: int, uid: int) -> int:
    """Root is 65534 in a user namespace, and its user may be 0. But only root can signal another user."""
    if code == SI_USER and (pid or uid != os.getuid() or uid == os.stat("/proc").st_uid):
        return pid
    return NOBODY
