"""Reading another user's process where root has few capabilities."""

from __future__ import annotations

import os

from gpuleash.node import proc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def as_owner(pid: int, read: Callable[[], None]) -> bool:
    """Root without CAP_SYS_PTRACE, as in a container, can still look with the owner's filesystem ids."""
    if os.geteuid() != 0 or not (owner := proc.process(pid)):
        return False
    import ctypes

    libc = ctypes.CDLL(None)
    libc.setfsgid(owner.gid)  # These two change only the calling thread.
    libc.setfsuid(owner.uid)
    try:
        read()
    except PermissionError:
        return False
    finally:
        libc.setfsuid(0)
        libc.setfsgid(os.getegid())
    return True
