"""What a rank of a distributed CUDA job does to the node's devices. Programs in a node import this."""

import contextlib
import fcntl
import os
import signal
import struct
import threading
import time
import warnings

POLL_SECONDS = 0.1

warnings.filterwarnings("ignore", ".*multi-threaded")  # Python 3.12 warns of what every DataLoader does.


def open_device(name):
    """Like CUDA's fds, it is inherited over fork and closed on exec."""
    return os.open(f"/dev/{name}", os.O_RDWR)


def open_all():
    """NCCL takes a handle on every GPU of the node, whichever the job was given. That pins no memory."""
    for name in os.listdir("/dev"):
        if name in ("nvidiactl", "nvidia-uvm") or name.removeprefix("nvidia").isdigit():
            with contextlib.suppress(PermissionError):  # ConstrainDevices
                open_device(name)


def take_memory(fd):
    """Both locks last, as memory does, until the last fd or mapping of this open file goes, in any fork.

    By the first, nvml_double.c learns which pid took the memory. The second is for `flock -xn /dev/nvidiaN`.
    """
    pid = int(os.readlink("/proc/self"))  # As the node knows it, even in a PID namespace of its own.
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_RDLCK, os.SEEK_SET, 2 * pid, 1, 0))
    fcntl.flock(fd, fcntl.LOCK_SH)


def start_polling(name="cuda-EvtHandlr"):
    """A CUDA process never sleeps: a thread of the library's wakes ten times a second. A fork has no such thread."""
    named = threading.Event()

    def poll():
        try:
            with open("/proc/thread-self/comm", "w") as comm:
                comm.write(name)
        finally:
            named.set()
        while True:
            time.sleep(POLL_SECONDS)

    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # They are the program's.
    threading.Thread(target=poll, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_SETMASK, before)
    named.wait()


def begin(minor=0):
    """Become a rank whose memory is on /dev/nvidiaMINOR."""
    open_all()
    take_memory(open_device(f"nvidia{minor}"))
    start_polling()
