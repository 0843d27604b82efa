"""What running work has in use. One daemon may serve several jobs or steps, and has the mark of the first.

In use means a connection from, or memory on the GPU of, the same user's running work. It covers the daemon and what it
started, and not the daemon's other clients. To have another job is not enough, or job arrays would keep every leak.
"""

from __future__ import annotations

from gpuleash.kill import family, owner
from gpuleash.model import (
    DESCENT,
    END,
    IN_USE,
    NEVER,
    NO_LONGER_IN_USE,
    SPARE,
    TICKS_PER_SECOND,
    UNKNOWN_PID,
    Decision,
    Frozen,
    Process,
    Running,
    Snapshot,
    Socket,
    Step,
    gpu_numbers,
)
from gpuleash.scan import gpus

FIRST_PANE_SECONDS = 2.0  # A pane that began this soon after its server was opened by whoever started the server.


class Use(Frozen):
    reason: str
    job: int | None = None  # The one that uses it, if that is known.


class Work(Frozen):
    """A running job, or a running step of the leftover's own job."""

    job: int
    began: float
    gpus: frozenset[int] | None  # None: unknown.


def spare_what_is_in_use(
    decisions: dict[int, Decision], running: dict[int, Running], snapshot: Snapshot
) -> dict[int, Decision]:
    """The decisions, with the leftovers that are in use spared."""
    leftovers = {pid: each for pid, each in decisions.items() if each.action == END and _can_be_spared(each, snapshot)}
    uses = _Uses(leftovers, running, snapshot).find() if leftovers else {}
    return {
        pid: _spared(each, uses[pid]) if pid in uses else _with_new_grace(each, snapshot)
        for pid, each in decisions.items()
    }


def _can_be_spared(leftover: Decision, snapshot: Snapshot) -> bool:
    """Not what Slurm is killing, or `run` was told to stop, or its user has named by pid."""
    request = snapshot.hook.request
    return not (leftover.missed_request or (leftover.asked_for and request and request.pids))


def _spared(leftover: Decision, use: Use) -> Decision:
    return leftover.but(action=SPARE, reason=use.reason, jobs=() if use.job is None else (use.job,))


def _with_new_grace(decision: Decision, snapshot: Snapshot) -> Decision:
    """The grace of a leftover that was in use begins when it no longer is."""
    if decision.action != END or not snapshot.note(decision.process, IN_USE):
        return decision
    freed = snapshot.note(decision.process, NO_LONGER_IN_USE)
    return decision.but(since=freed.time if freed else snapshot.now)


class _Uses:
    def __init__(self, leftovers: dict[int, Decision], running: dict[int, Running], snapshot: Snapshot) -> None:
        self._leftovers, self._running, self._snapshot = leftovers, running, snapshot
        self._inherited = family.inherited_sockets(snapshot)
        self._work: dict[int, tuple[list[Work], frozenset[int]]] = {}  # By owner: other work, and its own GPUs.
        self._lines = {  # Each leftover, and the leftovers above it.
            pid: [each.pid for each in snapshot.with_ancestors(leftover.process) if each.pid in leftovers]
            for pid, leftover in leftovers.items()
        }
        self._trees: dict[int, list[int]] = {}  # By the pid at the top.
        for pid, line in self._lines.items():
            self._trees.setdefault(line[-1], []).append(pid)

    def find(self) -> dict[int, Use]:
        """By pid, why each leftover that is in use has to stay."""
        able = {pid: leftover for pid, leftover in self._leftovers.items() if leftover.dead_end_at == NEVER}
        workers = {pid: use for pid, leftover in able.items() if (use := self._works_for(leftover))}
        servers = {pid: use for pid, leftover in able.items() if (use := self._has_a_client(leftover))}
        uses = self._around_workers(workers)
        self._add_whole_trees(servers, uses)
        return uses

    def _around_workers(self, workers: dict[int, Use]) -> dict[int, Use]:
        """Of the tree of one that works for another job, only the other holders go, with their own supervisors."""
        uses = {pid: use for worker, use in workers.items() for pid in self._lines[worker]}
        for pid, line in self._lines.items():
            above = next((workers[each] for each in line if each in workers), None)
            daemon = None if self._leftovers[pid].devices else uses.get(line[-1])
            if use := above or daemon:
                uses.setdefault(pid, use)
        return uses

    def _add_whole_trees(self, servers: dict[int, Use], uses: dict[int, Use]) -> None:
        """A server stays with all of its tree. So does each daemon that anything in use has called, as in Ray."""
        waiting = [*servers.items(), *((other, use) for pid, use in uses.items() for other in self._called_by(pid))]
        whole: set[int] = set()
        while waiting:
            server, use = waiting.pop()
            if (top := self._lines[server][-1]) in whole:
                continue
            whole.add(top)
            for pid in self._trees[top]:
                uses.setdefault(pid, use)
                waiting += [(other, use) for other in self._called_by(pid)]

    def _called_by(self, pid: int) -> list[int]:
        """The same user's leftovers in other trees that this one is connected to, but for its own clients."""
        snapshot, process = self._snapshot, self._leftovers[pid].process
        peers = [peer for socket in self._sockets_of(process) for peer in socket.peers]
        called = [peer for peer in peers if not snapshot.sockets.get(peer, Socket()).outbound]
        holders = {holder for peer in called for holder in snapshot.clients.get(peer, ())}
        return [other for other in holders & self._leftovers.keys() if self._is_another_tree_of_its_user(pid, other)]

    def _is_another_tree_of_its_user(self, pid: int, other: int) -> bool:
        same_user = self._leftovers[pid].process.uid == self._leftovers[other].process.uid
        return same_user and self._lines[pid][-1] != self._lines[other][-1]

    def _sockets_of(self, process: Process) -> list[Socket]:
        return list(filter(None, map(self._snapshot.sockets.get, process.sockets - self._inherited)))

    # Connections

    def _has_a_client(self, server: Decision) -> Use | None:
        if _has_only_its_makers_sockets(server, self._snapshot):
            return None
        for socket in self._sockets_of(server.process):
            for pid in _holders_of_the_other_end(socket, self._snapshot):
                if use := self._use_by(pid, socket, server):
                    return use
        return None

    def _use_by(self, pid: int, socket: Socket, server: Decision) -> Use | None:
        """Whether the process at the other end of the socket is a client, and is running work."""
        snapshot, client = self._snapshot, self._snapshot.tree.get(pid)
        if client is None:  # It cannot be read, so it may be any running job's.
            jobs = [] if socket.outbound else self._users_jobs(server)
            return Use(reason="has-client", job=jobs[0].job) if jobs else None
        if client.uid != server.process.uid or pid in self._leftovers:
            return None
        if socket.outbound and not _share_a_running_step(client, server, snapshot):
            return None
        return self._running_work_of(client, server)

    def _running_work_of(self, client: Process, server: Decision) -> Use | None:
        snapshot = self._snapshot
        if snapshot.command:
            return Use(reason="has-client") if client.pid in snapshot.command.in_other_runs else None
        evidence, step = owner.step_of(client, snapshot) or (None, None)
        if step:
            return Use(reason="has-client", job=step.job) if _runs_on(client, step, server, snapshot) else None
        return Use(reason="has-client", job=client.job) if evidence == DESCENT or client.job in self._running else None

    # Work that a daemon runs for another job or step

    def _users_jobs(self, leftover: Decision) -> list[Running]:
        return [job for job in self._running.values() if job.uid == leftover.process.uid]

    def _works_for(self, leftover: Decision) -> Use | None:
        if leftover.asked_for:  # All of this is inference, and its user knows better.
            return None
        if leftover.owner_id not in self._work:
            self._work[leftover.owner_id] = (
                self._other_work(leftover),
                _own_gpus(leftover, self._running, self._snapshot),
            )
        others, own = self._work[leftover.owner_id]
        for work in others:
            if work.job == leftover.process.job != leftover.job:
                return Use(reason="runs-for-job", job=work.job)
            if _is_on_its_gpu(leftover, own, work, self._top_of(leftover)):
                return Use(reason="on-jobs-gpu", job=work.job)
            if _may_be_its_pane(leftover.process, work, self._snapshot):
                return Use(reason="shared-terminal", job=work.job)
        return None

    def _top_of(self, leftover: Decision) -> Process:
        return self._leftovers[self._lines[leftover.process.pid][-1]].process

    def _other_work(self, leftover: Decision) -> list[Work]:
        """The user's other jobs, and the steps that were running beside the leftover's own when that ended."""
        snapshot, jobs = self._snapshot, [job for job in self._users_jobs(leftover) if job.job != leftover.job]
        found = [Work(job=job.job, began=job.began, gpus=gpus.given_to_job(job.job, snapshot)) for job in jobs]
        if leftover.reason == "step-over":
            found += [
                _step_as_work(each, snapshot)
                for each in snapshot.live_steps(leftover.job)
                if each.born < leftover.since
            ]
        # Where Slurm hands out no GPUs, none is any job's.
        return found if snapshot.site.gres else [work.but(gpus=frozenset()) for work in found]


def _step_as_work(step: Step, snapshot: Snapshot) -> Work:
    """The batch script's GPUs are all the job's, so they set nothing apart from the step that has ended."""
    given = frozenset[int]() if step.is_whole_job else gpus.given_to_step(step, snapshot)
    return Work(job=step.job, began=step.born, gpus=given)


def _own_gpus(leftover: Decision, running: dict[int, Running], snapshot: Snapshot) -> frozenset[int]:
    """Those that its owner is known to have been given."""
    if leftover.step and leftover.job in running:
        given = gpus.given_to_step(leftover.step, snapshot)
    else:
        given = gpus.given_to_job(leftover.job, snapshot)
    return given or gpus.devices_of(leftover.process.gpus, snapshot.site) or frozenset()


def _is_on_its_gpu(leftover: Decision, own: frozenset[int], work: Work, daemon: Process) -> bool:
    """Whether the leftover pins a GPU of that work, and the times say that it may be there for that work."""
    process = leftover.process
    pinned = frozenset(gpu_numbers(leftover.pins) if process.devices else ())
    theirs = pinned if work.gpus is None else pinned & work.gpus
    if theirs - own and work.began < max(leftover.since, process.started):
        return True
    # The GPU is its owner's too: both share it, as with MIG and shards, or the one has had it after the other.
    ordered_later = process.started > leftover.since or daemon.started < work.began
    return bool(theirs) and process.started > work.began and ordered_later


def _may_be_its_pane(process: Process, work: Work, snapshot: Snapshot) -> bool:
    """A pane has its server's mark, environment and so GPUs, whoever opened it. Only the times can tell."""
    in_pane = [process]
    for above in snapshot.ancestors(process):
        if above.is_multiplexer:
            started = next((each for each in reversed(in_pane) if each.devices), process).started
            came_with_the_server = work.began < above.started and started < above.started + FIRST_PANE_SECONDS
            return started >= work.began - 1 / TICKS_PER_SECOND and not came_with_the_server
        in_pane.append(above)
    return False


def _has_only_its_makers_sockets(leftover: Decision, snapshot: Snapshot) -> bool:
    """Whether it is a worker that a crashed program forked. The other ranks hang on the sockets that it inherited."""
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
    """Between the tasks of a running step, it does not matter which end called."""
    _, step = owner.step_of(client, snapshot) or (None, None)
    return step is not None and step.id in snapshot.live and step == server.step


def _runs_on(client: Process, step: Step, server: Decision, snapshot: Snapshot) -> bool:
    """Whether a process of that step is running work. Of the server's own step, only other tasks can be."""
    if step != server.step or any(above.is_stepd for above in snapshot.ancestors(client)):
        return owner.job_ended_at(owner.run_of(step), snapshot) is None
    failed = {server.process.task, *(task for task, _, _ in step.failures)}
    return step.id in snapshot.live and client.task not in failed
