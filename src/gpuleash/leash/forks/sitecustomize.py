"""Make each fork of a process that has a CUDA context give up the GPU at birth.

`gpuleash run --close-gpu-in-forks` has every Python of its command import this file as it starts. So it uses nothing
of gpuleash, imports only what is loaded already, and keeps to syntax that Python 2 can read.
"""

import os
import sys

_closing = False


def close_gpu_in_forks():
    # type: () -> None
    """From now on, a fork of this process holds no GPU, so the memory returns as soon as this process ends.

    That holds only for forks made after CUDA has started, which could not use it anyway. They get no signal, and live
    on. Calling it again changes nothing.
    """
    global _closing
    if not _closing:
        _closing = True
        os.register_at_fork(after_in_child=_close_gpu)


def _close_gpu():
    # type: () -> None
    try:
        devices = _open_devices()
        # NVML alone opens no nvidia-uvm, and a fork made after only that may still start CUDA.
        if not any(path.startswith(b"/dev/nvidia-uvm") for path in devices.values()):
            return
        null = os.open(os.devnull, os.O_RDWR)
        for fd in devices:  # libcuda still has the numbers, so no other file may get them.
            os.dup2(null, fd, os.get_inheritable(fd))
        os.close(null)
    except OSError:  # No /proc, or no fd to spare.
        pass


def _open_devices():
    # type: () -> dict[int, bytes]
    """Returns the path of each NVIDIA device that is open, by fd. fstat would block on a dead filesystem."""
    devices = {}
    directory = os.open("/proc/self/fd", os.O_RDONLY)
    try:
        for fd in os.listdir(directory):
            try:
                path = os.readlink(fd.encode(), dir_fd=directory)
            except OSError:  # The fd that listdir itself used.
                continue
            if path.startswith(b"/dev/nvidia"):
                devices[int(fd)] = path
    finally:
        os.close(directory)
    return devices


if __name__ == "sitecustomize":
    if hasattr(os, "register_at_fork"):  # From Python 3.7.
        close_gpu_in_forks()
    # Python imports only the first sitecustomize on its path, so step aside for the next. If there is none, Python
    # ignores the ImportError, as it would have without this file.
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    _this = sys.modules.pop("sitecustomize")  # Python 2 empties a module that nothing refers to.
    __import__("sitecustomize")
