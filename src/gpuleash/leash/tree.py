"""Everything below this process."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection

from gpuleash.model import Process
from gpuleash.node import proc

MOST_REAPS = 4096  # At a time, or a process that forks without pause could keep us here.


class Tree:
    """For a subreaper, that is all it ever started, however they tried to get away."""

    def __init__(self) -> None:
        self._me = os.getpid()
        self._listed = os.path.exists(f"/proc/{self._me}/task/{self._me}/children")
        self.statuses: dict[int, int | None] = {}  # Add a child's pid, and `reap` fills in how it ended.
        self.spared: set[tuple[int, int]] = set()  # Left out, with all that is below them.

    def reap(self) -> bool:
        """Returns whether any child is left.

        False is proof that all is released: a process can be reaped only when its last thread has closed its files,
        and no fork can slip past the kernel's own count.
        """
        for _ in range(MOST_REAPS):
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                break
            if self.statuses.get(pid, 0) is None:
                self.statuses[pid] = os.waitstatus_to_exitcode(status)
        return True

    def look(self, but: Collection[int] = ()) -> list[Process]:
        """Returns the live descendants, parents first, without the children in `but` and all below those.

        One that is being born or adopted may be missed.
        """
        children_of = _listed_children if self._listed else _scanned_children()
        found = self._confirmed([pid for pid in children_of(self._me) if pid not in but], self._me)
        for parent in found:
            children = self._confirmed(children_of(parent.pid), parent.pid)
            if children and proc.is_alive(*parent.key):  # Or the pid, and the children, may be a stranger's.
                found.extend(children)
        return found

    def _confirmed(self, pids: list[int], parent: int) -> list[Process]:
        """One read gives the start time and the parent, so a pid that changes hands is never signalled."""
        found = []
        for pid in pids:
            try:
                stat, process = proc.stat(pid), proc.process(pid, proc.mark_of(pid) or 0)
            except PermissionError:
                continue
            if stat and process and not stat.dead and stat.ppid == parent and (pid, stat.start) not in self.spared:
                exiting, forked = bool(stat.flags & proc.PF_EXITING), bool(stat.flags & proc.PF_FORKNOEXEC)
                found.append(process.but(ppid=parent, start=stat.start, name=stat.name, exiting=exiting, forked=forked))
        return found


def _listed_children(pid: int) -> list[int]:
    return list(set(map(int, proc.list_of_children(pid).split())))


def _scanned_children() -> Callable[[int], list[int]]:
    """For kernels without CONFIG_PROC_CHILDREN."""
    children: dict[int, list[int]] = {}
    for pid in proc.pids():
        try:
            if process := proc.process(pid):
                children.setdefault(process.ppid, []).append(pid)
        except PermissionError:
            continue
    return lambda pid: children.get(pid, [])
