"""The work that still runs, as far as it may depend on a leftover: its jobs, their GPUs, and its connections."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from gpuleash.model import Process, Running, Snapshot
from gpuleash.node import proc
from gpuleash.node.examine import Examiner
from gpuleash.scan.scan import stepd_above

FRESH_SECONDS = 1.0  # How long a search through the whole node is believed.


class RunningWork:
    def __init__(self) -> None:
        self._unrecorded: tuple[float, list[Running]] = 0.0, []
        self._holders: dict[int, list[Process]] = {}  # By socket inode.

    def jobs(self, snapshot: Snapshot) -> dict[int, Running]:
        found: dict[int, Running] = {}

        def add(job: int, uid: int, began: float, gpus: str) -> None:
            known = found.get(job)
            gpus = ",".join(filter(None, [gpus, known.gpus if known else ""]))
            found[job] = Running(job=job, uid=uid, began=min(began, known.began if known else began), gpus=gpus)

        for record in (record for each in snapshot.records.jobs.values() for record in each):
            answer = snapshot.answers.get(record.job)
            over = answer and answer.over and answer.asked > (record.began or 0)
            if record.began and record.uid is not None and record.began > (record.ended or 0) and not over:
                add(record.job, record.uid, record.began, record.gpus)
        for step in snapshot.records.steps.values():
            if snapshot.job_end(step) is None:
                add(step.job, step.uid, step.born, step.gpus or "")
        if snapshot.suspects and snapshot.now > self._unrecorded[0] + FRESH_SECONDS:
            self._unrecorded = snapshot.now, list(_unrecorded_jobs(snapshot))
        for running in self._unrecorded[1]:
            add(running.job, running.uid, running.began, running.gpus)
        return found

    def add_connections(self, snapshot: Snapshot) -> Snapshot:
        leftovers = [p for p in snapshot.suspects.values() if p.sockets and not _is_in_a_task(p, snapshot)]
        if not leftovers:
            return snapshot
        from gpuleash.node import sockets

        found, tree = sockets.of(leftovers), dict(snapshot.tree)
        peers = {peer for socket in found.values() for peer in socket.peers}
        clients: dict[int, tuple[int, ...]] = {}
        for process in snapshot.suspects.values():
            clients |= {inode: (*clients.get(inode, ()), process.pid) for inode in process.sockets & peers}
        wanted = peers - clients.keys()
        self._holders = {inode: each for inode, each in self._holders.items() if inode in wanted}
        stale = {inode for inode, each in self._holders.items() if not all(proc.is_alive(*p.key) for p in each)}
        if missing := wanted - self._holders.keys() | stale:
            self._holders |= {inode: [] for inode in missing}
            for pid in _pids_of({process.uid for process in leftovers}) - snapshot.suspects.keys():
                for inode in sockets.held_by(pid) & missing:
                    self._holders[inode] += filter(None, [_identified(pid)])
        for inode, each in self._holders.items():
            for client in filter(None, (_identified(process.pid) for process in each)):
                tree.setdefault(client.pid, stepd_above(client, tree)[0])
                clients[inode] = (*clients.get(inode, ()), client.pid)
        return snapshot.but(sockets=found, clients=clients, tree=tree)


def _is_in_a_task(process: Process, snapshot: Snapshot) -> bool:
    return not snapshot.moment.kind.after_sigkill and any(above.is_stepd for above in snapshot.ancestors(process))


def _pids_of(uids: set[int]) -> set[int]:
    found = set()
    for pid in proc.pids():
        with contextlib.suppress(OSError):
            if os.stat(f"/proc/{pid}").st_uid in uids:
                found.add(pid)
    return found


def _identified(pid: int) -> Process | None:
    with contextlib.suppress(OSError):
        stat, process = proc.stat(pid), proc.process(pid, proc.mark_of(pid) or 0)
        return process.but(start=stat.start) if stat and process and not process.dead else None
    return None


def _unrecorded_jobs(snapshot: Snapshot) -> Iterator[Running]:
    """A running step may have no record, or an older shim's. Its tasks' environment then says whose they are."""
    steps = snapshot.records.steps.values()
    described = {step.stepd[0] for step in steps if step.gpus is not None and step.id in snapshot.live}
    uids, tasks = {process.uid for process in snapshot.suspects.values()}, []
    for pid in _pids_of({0}) - described - set(proc.kernel_threads()):
        with contextlib.suppress(OSError):
            if proc.read(f"/proc/{pid}/comm") == b"slurmstepd\n" and (stepd := proc.process(pid)) and stepd.is_stepd:
                children = filter(None, map(_identified, proc.children(pid)))
                tasks += [task for task in children if task.uid in uids and (task.uid or task.mark)][:1]
    for task in Examiner().examine(tasks, lambda task: True).values() if tasks else ():
        if task.job:
            yield Running(job=task.job, uid=task.uid, began=task.started, gpus=task.gpus)
