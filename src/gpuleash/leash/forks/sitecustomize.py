"""Make each fork of a process that has a CUDA context give up the GPU at birth.

`gpuleash run --close-gpu-in-forks` has every Python of its command import this file as it starts. So it uses nothing
of gpuleash, imports only what is loaded already, and keeps to syntax that Python 2 can read.
"""

import os
import sys

_closing = False
_gpu_files = {}  # type: dict[int, tuple[int, int] | None]


def close_gpu_in_forks():
    # type: () -> None
    """From now on, a fork of this process holds no GPU, so the memory returns as soon as this process ends.

    That holds only for forks made after CUDA has started, which could not use it anyway. They get no signal, and live
    on. Calling it again changes nothing.
    """
    global _closing
    if not _closing:
        _closing = True
        os.register_at_fork(before=_find_gpu_files, after_in_child=_close_gpu_files)


def _find_gpu_files():
    # type: () -> None
    """In the parent, because the kernel has its /proc/self/fd at hand, and would have to build each child's."""
    global _gpu_files
    try:
        devices = _open_devices()
        # NVML alone opens no nvidia-uvm, and a fork made after only that may still start CUDA.
        has_context = any(path.startswith(b"/dev/nvidia-uvm") for path in devices.values())
        _gpu_files = {fd: _identity(fd) for fd in devices} if has_context else {}
    except OSError:  # No /proc, or no fd to spare.
        _gpu_files = {}


def _close_gpu_files():
    # type: () -> None
    if not _gpu_files:
        return
    try:
        null = os.open(os.devnull, os.O_RDWR)
        for fd, identity in _gpu_files.items():
            if identity and _identity(fd) == identity:  # Another thread may have reused the number before the fork.
                os.dup2(null, fd, os.get_inheritable(fd))  # libcuda still has the number, so no other file may get it.
        os.close(null)
    except OSError:
        pass


def _identity(fd):
    # type: (int) -> tuple[int, int] | None
    try:
        info = os.fstat(fd)
    except OSError:
        return None
    return info.st_dev, info.st_ino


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
