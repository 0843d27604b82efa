"""Memory that no pid explains may be any leak's on that GPU. Each counts only what no other has."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os

from gpuleash.node import proc, records

SIZE = 4096  # One page, rewritten in place, so that it goes on working when /run fills.


class SharedMemory:
    """Without `shared`, or where /run cannot be written, it knows only of this sweep."""

    def __init__(self, shared: bool) -> None:
        self._shared = shared
        self._left: dict[str, tuple[float, int]] = {}  # When each figure was last counted down, and to what.

    def count_down(self, name: str, before: int, as_of: float, after: int) -> int:
        """A figure was `before` at `as_of`, and is now `after`. Returns how much others have counted meanwhile."""
        with contextlib.ExitStack() as held:
            fd = None
            with contextlib.suppress(OSError, ValueError):
                if self._shared:  # Only root can open it, so no user can hold the lock.
                    fd = os.open(f"{records.directory(create=True)}/tab", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                    held.callback(os.close, fd)
                    fcntl.flock(fd, fcntl.LOCK_EX)
                    self._left = json.loads(os.pread(fd, SIZE, 0))
            time, mib = self._left.get(name, (0, 0))
            left = min(before, mib) if as_of < time <= proc.now() else before
            if after < left:
                self._left[name] = proc.now(), after
                with contextlib.suppress(OSError):
                    if fd is not None:
                        os.pwrite(fd, json.dumps(self._left).encode().ljust(SIZE), 0)
        return before - left
