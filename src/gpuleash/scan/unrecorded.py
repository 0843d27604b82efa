"""A running step may have no record, as when /run is full. Its tasks' environment then says whose they are."""

from __future__ import annotations

import contextlib

from gpuleash.model import Process, Running, Snapshot
from gpuleash.node import proc
from gpuleash.node.examine import Examiner
from gpuleash.scan.connections import identified

FRESH_SECONDS = 1.0  # How long a search through the whole node is believed.


class UnrecordedJobs:
    def __init__(self) -> None:
        self._found: tuple[Running, ...] = ()
        self._found_at = 0.0

    def find(self, snapshot: Snapshot) -> tuple[Running, ...]:
        """Only those of the users whose processes the scan is about."""
        if snapshot.processes and snapshot.now > self._found_at + FRESH_SECONDS:
            uids = {process.uid for process in snapshot.processes.values()}
            tasks = [task for stepd in _stepds(snapshot) for task in _tasks(stepd, uids)[:1]]
            self._found, self._found_at = _jobs_of(tasks), snapshot.now
        return self._found


def _stepds(snapshot: Snapshot) -> list[int]:
    live = map(snapshot.records.steps.__getitem__, snapshot.live)
    described = {step.stepd[0] for step in live}
    return [pid for pid in proc.pids_of({0}) - described - set(proc.kernel_threads()) if _is_stepd(pid)]


def _is_stepd(pid: int) -> bool:
    with contextlib.suppress(OSError):
        if proc.read(f"/proc/{pid}/comm") == b"slurmstepd\n" and (process := proc.process(pid)):
            return process.is_stepd
    return False


def _tasks(stepd: int, uids: set[int]) -> list[Process]:
    """Root's children of slurmstepd are Slurm's helpers, unless they have a mark."""
    children = filter(None, map(identified, proc.children(stepd)))
    return [child for child in children if child.uid in uids and (child.uid or child.mark)]


def _jobs_of(tasks: list[Process]) -> tuple[Running, ...]:
    examined = Examiner().examine(tasks, lambda task: True).values() if tasks else ()
    return tuple(
        Running(job=task.job, uid=task.uid, began=task.started, gpus=task.gpus) for task in examined if task.job
    )
