"""A keeper's name and command line, from which other runs learn what it is doing."""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

from gpuleash.leash import kernel
from gpuleash.node import proc

NAME = "tree-keeper"  # Without "gpuleash", so that `pkill -9 gpuleash` leaves it to clean up.
LINGERING_NAME = "daemon-keeper"  # Its run has returned, and it only waits for a shared daemon's last client to go.


class Nameplate(NamedTuple):
    """From it, a later `gpuleash run` learns whether to wait for this keeper."""

    holder: int
    session: int  # The holder's.
    opener: int = 0  # The parent of that session's leader.
    depth: int = 0  # How many ancestors the keeper began with. It shows 0 until the run is interrupted.

    @classmethod
    def of_this_keeper(cls, holder: int) -> Nameplate:
        """Call it before leaving the holder's session."""
        session = os.getsid(0)
        return cls(holder, session, [*proc.ancestors(session), 0][0], len(proc.ancestors(os.getpid())))

    @classmethod
    def read(cls, pid: int) -> Nameplate | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            if proc.read(f"/proc/{pid}/comm") == f"{NAME}\n".encode():
                return cls(*map(int, (proc.read(f"/proc/{pid}/cmdline") or b"").strip(b"\0").split()[1:]))
        return None

    def put_up(self) -> None:
        kernel.rename(NAME.encode(), " ".join(map(str, (NAME, *self))).encode())
