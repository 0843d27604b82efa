"""Signals as bytes to read, for the processes that stand between a command and whoever signals it."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterable

FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP, signal.SIGSYS}
STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
OWN = {signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ}
CATCHABLE = frozenset(map(int, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP} - FAULTS))
RELAYED = CATCHABLE - STOPS - OWN  # A terminal stops the whole process group, and the command is in it.


def block() -> list[int]:
    """Hold signals back until there is an inbox. Returns the mask that was in force."""
    return list(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)))


class Inbox:
    def __init__(self, numbers: Iterable[int]) -> None:
        self.fd, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in numbers:
            signal.signal(number, lambda number, frame: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def take(self) -> bytes:
        try:
            return os.read(self.fd, 1 << 16)
        except BlockingIOError:
            return b""
