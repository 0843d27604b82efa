"""The one place where gpuleash signals a process that is not its own helper."""

from __future__ import annotations

import contextlib
import errno
import os
import signal

from gpuleash.node import proc


def send(pid: int, start: int, *signals: signal.Signals) -> bool:
    """Signal the process that has this pid and this start time. Returns False if it is gone.

    The pidfd is opened before the check, so a pid that is reused after the check cannot be hit. Without
    pidfds (old kernels, some seccomp profiles and Python builds) that takes a lap of all pids within microseconds.
    """
    if pid <= 1:
        raise ValueError(f"refusing to signal pid {pid}")
    try:
        pidfd: int | None = os.pidfd_open(pid)
    except ProcessLookupError:
        return False
    except (OSError, AttributeError):
        pidfd = None
    try:
        for position, number in enumerate(signals):
            if not proc.is_alive(pid, start):
                return position > 0
            with contextlib.suppress(ProcessLookupError):
                if pidfd is None or not _sent_through(pidfd, number):
                    os.kill(pid, number)
        return True
    finally:
        if pidfd is not None:
            os.close(pidfd)


def _sent_through(pidfd: int, number: signal.Signals) -> bool:
    try:
        signal.pidfd_send_signal(pidfd, number)
    except AttributeError:
        return False
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.EPERM):  # Either may be seccomp. kill(2) gives the true answer.
            return False
        raise
    return True
