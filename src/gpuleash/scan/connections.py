"""The sockets of the processes that a scan is about, and which of the same user's processes are at the other ends."""

from __future__ import annotations

import contextlib

from gpuleash.model import UNKNOWN_PID, Process, Snapshot, Socket
from gpuleash.node import proc
from gpuleash.scan.walk import stepd_above


class Connections:
    def __init__(self) -> None:
        self._holders: dict[int, list[Process]] = {}  # By inode. Finding them means reading all of a user's fds.
        self._some_are_unread = False
        self._neighbours: list[int] = []  # A pid in each network namespace that the servers' users have.
        self._loose_ends: set[int] = set()  # The sockets whose other end was in none of those.

    def add_to(self, snapshot: Snapshot) -> Snapshot:
        servers = [each for each in snapshot.processes.values() if each.sockets and not _is_in_a_task(each, snapshot)]
        if not servers:
            return snapshot
        found, tree = self._sockets_of(servers), dict(snapshot.tree)
        peers = {peer for socket in found.values() for peer in socket.peers}
        clients = _holders_among(snapshot, peers)
        self._look_for(peers - clients.keys(), {server.uid for server in servers}, snapshot)
        return snapshot.but(sockets=found, clients=clients | self._other_clients(tree, snapshot), tree=tree)

    def reread(self, snapshot: Snapshot) -> Snapshot:
        """Returns the snapshot, with the clients that have called since.

        On a busy node a scan is seconds old by its signal.
        """
        if not any(socket.listens for socket in snapshot.sockets.values()):
            return snapshot
        processes = {pid: _with_new_sockets(each) for pid, each in snapshot.processes.items()}
        return self.add_to(snapshot.but(processes=processes))

    def _sockets_of(self, servers: list[Process]) -> dict[int, Socket]:
        """A new loose end may lead into a container, so the users' network namespaces are then listed again."""
        from gpuleash.node import sockets

        found = sockets.of(servers, self._neighbours)
        if _loose_ends(servers, found) - self._loose_ends:
            self._neighbours = sockets.one_per_namespace(proc.pids_of({server.uid for server in servers}))
            found = sockets.of(servers, self._neighbours) if self._neighbours[1:] else found
        self._loose_ends = _loose_ends(servers, found)
        return found

    def _look_for(self, inodes: set[int], uids: set[int], snapshot: Snapshot) -> None:
        from gpuleash.node import sockets

        self._holders = {inode: each for inode, each in self._holders.items() if inode in inodes and _all_live(each)}
        if not (missing := inodes - self._holders.keys()):
            return
        self._holders |= {inode: [] for inode in missing}
        self._some_are_unread = False
        for pid in proc.pids_of(uids) - snapshot.processes.keys():
            held = sockets.held_by(pid)
            self._some_are_unread |= held is None
            for inode in missing.intersection(held or ()):
                self._holders[inode] += filter(None, [identified(pid)])

    def _other_clients(self, tree: dict[int, Process], snapshot: Snapshot) -> dict[int, tuple[int, ...]]:
        """Returns, by inode, the holders that the scan is not about. They are added to `tree`, with their ancestors."""
        may_be_unread = self._some_are_unread or any(each.unseen for each in snapshot.processes.values())
        clients: dict[int, tuple[int, ...]] = {}
        for inode, holders in self._holders.items():
            present = list(filter(None, (identified(holder.pid) for holder in holders)))
            for client in present:
                tree.setdefault(client.pid, stepd_above(client, tree)[0])
            clients[inode] = tuple(client.pid for client in present) or ((UNKNOWN_PID,) if may_be_unread else ())
        return clients


def _loose_ends(servers: list[Process], found: dict[int, Socket]) -> set[int]:
    return {inode for server in servers for inode in server.sockets if inode not in found or not found[inode].local}


def _with_new_sockets(process: Process) -> Process:
    """One that has not run since it was read has none."""
    from gpuleash.node import sockets

    if process.unseen or proc.cpu_used(process.pid) == process.cpu:
        return process
    return process.but(sockets=process.sockets.union(sockets.held_by(process.pid) or ()))


def _holders_among(snapshot: Snapshot, inodes: set[int]) -> dict[int, tuple[int, ...]]:
    found: dict[int, list[int]] = {}
    for process in snapshot.processes.values():
        for inode in process.sockets & inodes:
            found.setdefault(inode, []).append(process.pid)
    return {inode: tuple(pids) for inode, pids in found.items()}


def _all_live(processes: list[Process]) -> bool:
    return all(proc.is_alive(*process.key) for process in processes)


def _is_in_a_task(process: Process, snapshot: Snapshot) -> bool:
    return not snapshot.hook.after_sigkill and any(above.is_stepd for above in snapshot.ancestors(process))


def identified(pid: int) -> Process | None:
    """Returns the process with its mark and its start time, if it lives and can be read."""
    with contextlib.suppress(OSError):
        stat, process = proc.stat(pid), proc.process(pid, proc.mark_of(pid) or 0)
        return process.but(start=stat.start) if stat and process and not process.dead else None
    return None
