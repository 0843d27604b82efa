"""Whether running work is connected to a leftover: the first of in_use.py's grounds."""

from __future__ import annotations

from gpuleash.kill import family, owner
from gpuleash.model import DESCENT, END, UNKNOWN_PID, Decision, Process, Running, Snapshot, Socket, Step, Use


class Clients:
    """`left` are the processes that have outlived their task, step or job, by pid."""

    def __init__(self, left: dict[int, Decision], running: dict[int, Running], snapshot: Snapshot) -> None:
        self._left, self._running, self._snapshot = left, running, snapshot
        self._inherited = family.inherited_sockets(snapshot)

    def use_of(self, server: Decision) -> Use | None:
        """Returns the use that a client makes of it, if any client is running work of its user."""
        if _has_only_its_makers_sockets(server, self._snapshot):
            return None
        for socket in self._sockets_of(server.process):
            for pid in _holders_of_the_other_end(socket, self._snapshot):
                if use := self._use_by(pid, socket, server):
                    return use
        return None

    def called_by(self, process: Process) -> set[int]:
        """Returns its user's leftovers that it has called. Those above it run other work too, and are left out."""
        snapshot = self._snapshot
        peers = [peer for socket in self._sockets_of(process) for peer in socket.peers]
        called = [peer for peer in peers if not snapshot.sockets.get(peer, Socket()).outbound]
        holders = {holder for peer in called for holder in snapshot.clients.get(peer, ())}
        holders -= {above.pid for above in snapshot.ancestors(process)}
        return {pid for pid in holders & self._left.keys() if self._left[pid].process.uid == process.uid}

    def _sockets_of(self, process: Process) -> list[Socket]:
        return list(filter(None, map(self._snapshot.sockets.get, process.sockets - self._inherited)))

    def _use_by(self, pid: int, socket: Socket, server: Decision) -> Use | None:
        """Returns whether the process at the other end of the socket is a client, and is running work."""
        snapshot, client = self._snapshot, self._snapshot.tree.get(pid)
        if client is None:  # It cannot be read, so it may be any running job's.
            return None if socket.outbound else self._any_job_of(server.process.uid)
        if client.uid != server.process.uid or (pid in self._left and self._left[pid].action == END):
            return None
        if socket.outbound and not _share_a_running_step(client, server, snapshot):
            return None
        return self._running_work_of(client, server)

    def _any_job_of(self, uid: int) -> Use | None:
        return next((Use(reason="has-client", job=job.job) for job in self._running.values() if job.uid == uid), None)

    def _running_work_of(self, client: Process, server: Decision) -> Use | None:
        snapshot = self._snapshot
        if snapshot.command:
            return Use(reason="has-client") if client.pid in snapshot.command.in_other_runs else None
        evidence, step = owner.step_of(client, snapshot) or (None, None)
        if step:
            return Use(reason="has-client", job=step.job) if _runs_on(client, step, server, snapshot) else None
        return Use(reason="has-client", job=client.job) if evidence == DESCENT or client.job in self._running else None


def _has_only_its_makers_sockets(leftover: Decision, snapshot: Snapshot) -> bool:
    """Returns whether it is a worker that a crashed program forked.

    The other ranks hang on the sockets that it inherited.
    """
    process, step = leftover.process, leftover.step
    if not process.forked or process.leads_session:
        return False
    if snapshot.command:
        return snapshot.command.failed
    return leftover.owner.kind == owner.TASK and step is not None and step.session in (0, process.session)


def _holders_of_the_other_end(socket: Socket, snapshot: Snapshot) -> list[int]:
    if socket.peers:
        return [pid for peer in socket.peers for pid in snapshot.clients.get(peer, ())]
    return [UNKNOWN_PID] if socket.local and not socket.listens else []  # This kernel does not name a socket's peer.


def _share_a_running_step(client: Process, server: Decision, snapshot: Snapshot) -> bool:
    """Returns whether both are of one running step.

    Between the tasks of a running step, it does not matter which end called.
    """
    _, step = owner.step_of(client, snapshot) or (None, None)
    return step is not None and step.id in snapshot.live and step == server.step


def _runs_on(client: Process, step: Step, server: Decision, snapshot: Snapshot) -> bool:
    """Returns whether a process of that step is running work. Of the server's own step, only other tasks can be."""
    if step != server.step or any(above.is_stepd for above in snapshot.ancestors(client)):
        return owner.job_ended_at(owner.run_of(step), snapshot) is None
    failed = {server.process.task, *(task for task, _, _ in step.failures)}
    return step.id in snapshot.live and client.task not in failed
