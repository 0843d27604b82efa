"""What counts as work: CPU time, writing or waiting for a disk, in any thread.

A helper thread that only wakes does no work, and every CUDA process has one. A main thread that wakes does no work
either, but the process is not idle: it may be polling for the end of a save.
"""

from __future__ import annotations

from gpuleash.model import WORKED, Activity, Key, Process, Snapshot

BUSY_CPU_SHARE = 0.05  # Of one CPU, over a second. Threads that only wake use far less.
WORK_CPU_SECONDS = 0.25  # In all, since it was first seen.
MISSED_SECONDS = 5.0  # A scan can miss a process while it is being adopted.


class Watch:
    """What one sweep remembers from scan to scan."""

    def __init__(self) -> None:
        self._activity: dict[Key, Activity] = {}
        self._had_no_gpu: frozenset[Key] = frozenset()

    def add_to(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot, with what this scan and the earlier ones show. Call it once for each scan."""
        now, processes = snapshot.now, snapshot.processes.values()
        activity = {key: each for key, each in self._activity.items() if now < each.seen_at + MISSED_SECONDS}
        for process in processes:
            before = self._activity.get(process.key)
            activity[process.key] = _after(before, process, now) if before else _first(process, now)
        earlier = self._had_no_gpu
        self._had_no_gpu |= {each.key for each in processes if snapshot.hook.closes(each) and _has_no_gpu(each)}
        self._activity = activity
        return snapshot.but(activity=activity, had_no_gpu=earlier)


def of(process: Process, snapshot: Snapshot) -> Activity:
    """A process that has not been watched counts as busy until now."""
    return snapshot.activity.get(process.key) or _first(process, snapshot.now)


def has_worked(process: Process, snapshot: Snapshot) -> bool:
    """Whether this sweep, or an earlier one, has seen it work."""
    return of(process, snapshot).has_worked or snapshot.note(process, WORKED) is not None


def _has_no_gpu(process: Process) -> bool:
    return not (process.devices or process.exiting or process.unseen)


def _first(process: Process, now: float) -> Activity:
    sample = (now, process.cpu)
    return Activity(first=process, latest=process, seen_at=now, idle_since=now, only_polls_since=now, cpu_sample=sample)


def _after(before: Activity, process: Process, now: float) -> Activity:
    works = _is_working(before, process, now)
    changes: dict[str, object] = {}
    if works or _main_thread_woke(before.latest, process):
        changes["idle_since"] = now
    if works or process.sockets != before.latest.sockets:
        changes["only_polls_since"] = now
    if works or now >= before.cpu_sample[0] + 1:
        changes["cpu_sample"] = (now, process.cpu)
    if process.devices and _has_no_gpu(before.latest):
        changes["opened_gpu_at"] = now
    return before.but(latest=process, seen_at=now, has_worked=_has_worked(before, process), **changes)


def _is_working(before: Activity, process: Process, now: float) -> bool:
    """What cannot be read counts as busy."""
    sampled_at, cpu = before.cpu_sample
    computes = process.cpu - cpu > BUSY_CPU_SHARE * max(now - sampled_at, 1)
    return computes or process.written > before.latest.written or process.on_disk or bool(process.unseen)


def _main_thread_woke(before: Process, process: Process) -> bool:
    if process.wakes is None:  # /proc does not say which thread ran.
        return process.cpu != before.cpu
    return process.wakes != before.wakes


def _has_worked(before: Activity, process: Process) -> bool:
    if before.has_worked or process.on_disk:
        return True
    return process.written > before.first.written or process.cpu > before.first.cpu + WORK_CPU_SECONDS
