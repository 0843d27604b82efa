"""Which processes are one piece of work, and which of their sockets are their own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable

from gpuleash.model import Process, Snapshot


def families(processes: Collection[Process]) -> list[list[Process]]:
    """Returns the processes in groups. A parent and its child are in one group, and so are the two ends of a pipe."""
    leaders = {process.pid: process.pid for process in processes}

    def leader_of(pid: int) -> int:
        while leaders[pid] != pid:
            leaders[pid] = leaders[leaders[pid]]
            pid = leaders[pid]
        return pid

    connecting = read_by(processes) & written_by(processes)
    first_holders: dict[int, int] = {}
    for process in processes:
        pipes = connecting & (process.reads | process.writes)
        relatives = {process.ppid, *(first_holders.setdefault(pipe, process.pid) for pipe in pipes)}
        for relative in relatives & leaders.keys():
            leaders[leader_of(process.pid)] = leader_of(relative)
    groups: dict[int, list[Process]] = {}
    for process in processes:
        groups.setdefault(leader_of(process.pid), []).append(process)
    return list(groups.values())


def read_by(processes: Iterable[Process]) -> set[int]:
    """Returns the pipes whose read end any of them holds."""
    return set[int]().union(*(process.reads for process in processes))


def written_by(processes: Iterable[Process]) -> set[int]:
    return set[int]().union(*(process.writes for process in processes))


def maker_of(process: Process, snapshot: Snapshot) -> Process | None:
    """Returns the process that a fork is a copy of, if that is still its parent."""
    parent = snapshot.processes.get(process.ppid)
    return parent if parent and parent.uid == process.uid and parent.program in (process.program, None) else None


def inherited_sockets(snapshot: Snapshot) -> set[int]:
    """Returns the connections that several forks share, whose maker is gone.

    They were the maker's, and nobody serves them.
    """
    holders: Counter[int] = Counter()
    served: set[int] = set()
    for process in snapshot.processes.values():
        if not process.forked or process.has_context:
            served |= process.sockets
        elif not maker_of(process, snapshot):
            holders.update(process.sockets)
    shared = {inode for inode, count in holders.items() if count > 1} - served
    return {inode for inode in shared & snapshot.sockets.keys() if not snapshot.sockets[inode].listens}


def has_a_connection(family: Iterable[Process], inherited: set[int], snapshot: Snapshot) -> bool:
    """Returns whether any of them has a connection of its own to something outside the family."""
    own = {inode for process in family for inode in process.sockets}
    for socket in filter(None, map(snapshot.sockets.get, own - inherited)):
        leads_outside = not own.issuperset(socket.peers) if socket.peers else not socket.listens
        if leads_outside:
            return True
    return False


def listens(process: Process, snapshot: Snapshot) -> bool:
    return any(snapshot.sockets[inode].listens for inode in process.sockets & snapshot.sockets.keys())
