"""A line at the end of a batch job's output file, once Slurm has closed it."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Collection

from gpuleash.model import Step
from gpuleash.node import proc
from gpuleash.node.child import Child, NoAnswer

SECONDS = 2.0  # The file server may be dead.


class Append:
    """It starts at once, in a child. The path is the user's, so it is opened with the user's ids."""

    def __init__(self, batch: Step, gid: int, groups: Collection[int], text: str) -> None:
        def write(question: None) -> bool:
            with contextlib.suppress(PermissionError):  # A user namespace may forbid it.
                os.setgroups(sorted(groups))
            os.setgid(gid)
            os.setuid(batch.uid)
            fd = os.open(batch.output, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY)
            return stat.S_ISREG(os.fstat(fd).st_mode) and os.write(fd, text.encode()) == len(text.encode())

        self._deadline = proc.now() + SECONDS
        self._child: Child | None = None
        self._succeeded = False
        with contextlib.suppress(OSError):
            self._child = Child(write)
            os.setpgid(self._child.pid, self._child.pid)  # slurmd kills a finished script's process group.
            self._child.ask()

    def is_over(self) -> bool:
        """Returns whether it has succeeded, failed or run out of time. This does not wait."""
        if self._child and (self._child.has_answered() or proc.now() > self._deadline):
            self.wait()
        return self._child is None

    def wait(self) -> bool:
        """Returns whether the text was written."""
        if self._child:
            with contextlib.suppress(OSError, NoAnswer), contextlib.closing(self._child):
                self._succeeded = bool(self._child.answer(self._deadline - proc.now()))
            self._child = None
        return self._succeeded
