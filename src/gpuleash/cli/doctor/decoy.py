"""A leak made by `gpuleash doctor --prove`.

It runs as a job's script or task, with only the standard library. Doctor holds a lock on one byte of a file that
every job can open, and all that is started here waits for that byte. So nothing outlives doctor, however doctor
ends, and doctor signals nothing. The leak locks a byte of its own, which tells doctor that it lives.
"""

from __future__ import annotations

import fcntl
import os
import resource
import signal
import sys

BOARD = "/dev/zero"  # A job may have a /tmp and pids of its own.
RLIMIT_LOCKS = 10


def leak(board: int, device: str, doctors_byte: int, own_byte: int) -> None:
    """Leave an idle orphan that has `device` open."""
    os.open(device, os.O_RDONLY)
    waiting, ready = os.pipe()
    if child := os.fork():
        os.close(ready)
        os.waitpid(child, 0)
        os.read(waiting, 1)
        return
    try:
        os.setsid()
        if not os.fork():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            for fd in (0, 1, 2):
                os.dup2(board, fd)
            fcntl.lockf(board, fcntl.LOCK_EX, 1, own_byte)
            os.close(ready)
            fcntl.lockf(board, fcntl.LOCK_SH, 1, doctors_byte)
    finally:
        os._exit(0)


def main(device: str, doctors_byte: int, own_byte: int, stay_byte: int | None = None) -> None:
    """Leak, and print the mark. A job's script then stays until doctor lets go of `stay_byte`."""
    board = os.open(BOARD, os.O_RDWR)
    leak(board, device, doctors_byte, own_byte)
    print(resource.getrlimit(RLIMIT_LOCKS)[0], flush=True)
    if stay_byte is not None:
        fcntl.lockf(board, fcntl.LOCK_SH, 1, stay_byte)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
