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
import threading
import time

BOARD = "/dev/zero"  # A job may have a /tmp and pids of its own.
RLIMIT_LOCKS = 10
NAME = "gpuleash-proof"  # By this, `gpuleash report` leaves its leaks out.
UVM = "/dev/nvidia-uvm"


def leak(board: int, device: str, doctors_byte: int, own_byte: int) -> None:
    """Leave an idle orphan that has `device` open. With nvidia-uvm too, it passes for a dead rank's worker."""
    for path in (device, *[UVM] * os.path.exists(UVM)):
        os.open(path, os.O_RDONLY)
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
            with open("/proc/self/comm", "w") as comm:
                comm.write(NAME)
            fcntl.lockf(board, fcntl.LOCK_EX, 1, own_byte)
            watch = threading.Thread(target=await_byte, args=(board, doctors_byte))
            watch.start()
            os.close(ready)
            watch.join()
    finally:
        os._exit(0)


def await_byte(board: int, byte: int) -> None:
    """For a helper thread, which may poll. A wait for a file's lock would count as work."""
    while True:
        try:
            fcntl.lockf(board, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, byte)
            return
        except (BlockingIOError, PermissionError):
            time.sleep(0.1)


def main(device: str, doctors_byte: int, own_byte: int, stay_byte: int | None = None) -> None:
    """Leak, and print the mark. A job's script then stays until doctor lets go of `stay_byte`."""
    board = os.open(BOARD, os.O_RDWR)
    leak(board, device, doctors_byte, own_byte)
    print(resource.getrlimit(RLIMIT_LOCKS)[0], flush=True)
    if stay_byte is not None:
        fcntl.lockf(board, fcntl.LOCK_SH, 1, stay_byte)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
