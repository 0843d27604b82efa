"""A line at the end of a batch job's output file, once Slurm has closed it."""

from __future__ import annotations

import contextlib
import os
import stat

from gpuleash.model import Process, Step
from gpuleash.node import proc
from gpuleash.node.child import Child, NoAnswer

SECONDS = 2.0  # The file server may be dead.


def append(batch: Step, member: Process, text: str) -> bool:
    """The path is the user's, so it is opened with the user's ids. `member` is a process of the job."""

    def write(question: None) -> bool:
        groups = proc.groups(member.pid)
        with contextlib.suppress(PermissionError):  # A user namespace may forbid it.
            os.setgroups(sorted(groups))
        os.setgid(member.gid)
        os.setuid(batch.uid)
        fd = os.open(batch.output, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY)
        return stat.S_ISREG(os.fstat(fd).st_mode) and os.write(fd, text.encode()) == len(text.encode())

    with contextlib.suppress(OSError, NoAnswer), contextlib.closing(Child(write)) as child:
        child.ask()
        return bool(child.answer(SECONDS))
    return False
