"""What counts as work: CPU time, writing, or waiting for a disk or a file server, in any thread.

A helper thread that only wakes does no work, and every CUDA process has one. A main thread that wakes does no work
either, but the process is not idle: it may be polling for the end of a save. Idle means known to be idle.
"""

from __future__ import annotations

from gpuleash.kill.owner import pins_a_gpu
from gpuleash.model import WORKED, Activity, Key, Process, Snapshot

BUSY_CPU_SHARE = 0.05  # Of one CPU, over a second. Threads that only wake use far less.
WORK_CPU_SECONDS = 0.25  # In all, since it was first seen.
SETTLE_SECONDS = 0.5  # After it is first seen. Its owner's end may itself have woken it, by closing a pipe.
MISSED_SECONDS = 5.0  # A scan can miss a process while it is being adopted.


class Watch:
    """What one sweep remembers from scan to scan."""

    def __init__(self) -> None:
        self._activity: dict[Key, Activity] = {}
        self._held_at_first: frozenset[Key] | None = None
        self._had_no_gpu: frozenset[Key] = frozenset()

    def add_to(self, snapshot: Snapshot) -> Snapshot:
        """Returns the snapshot, with what this scan and the earlier ones show. Call it once for each scan."""
        now, processes = snapshot.now, snapshot.processes.values()
        activity = {key: each for key, each in self._activity.items() if now < each.seen_at + MISSED_SECONDS}
        for process in processes:
            before = self._activity.get(process.key)
            activity[process.key] = _after(before, process, now) if before else _first(process, now)
        self._activity = activity
        return self._with_who_held_a_gpu(snapshot).but(activity=activity)

    def _with_who_held_a_gpu(self, snapshot: Snapshot) -> Snapshot:
        """Returns the snapshot with which processes of the step or task that has just ended hold a GPU."""
        closed, earlier = list(filter(snapshot.occasion.has_just_ended, snapshot.processes.values())), self._had_no_gpu
        if self._held_at_first is None:
            self._held_at_first = frozenset(each.key for each in closed if each.devices)
        self._had_no_gpu |= {each.key for each in closed if _is_all_read(each) and not pins_a_gpu(each, snapshot)}
        return snapshot.but(held_at_first=self._held_at_first, had_no_gpu=earlier)


def of(process: Process, snapshot: Snapshot) -> Activity:
    """Returns what the process has been seen to do. A process that has not been watched counts as busy until now."""
    return snapshot.activity.get(process.key) or _first(process, snapshot.now)


def has_worked(process: Process, snapshot: Snapshot) -> bool:
    """Returns whether this sweep, or an earlier one, has seen it work."""
    return of(process, snapshot).has_worked or snapshot.note(process, WORKED) is not None


def idle_ever_since(process: Process, snapshot: Snapshot) -> float | None:
    """Returns since when it has been idle, or None unless it is known to have been ever since it was first seen."""
    watched = of(process, snapshot)
    return (
        watched.idle_since if process.rests and watched.idle_since <= watched.first_seen_at + SETTLE_SECONDS else None
    )


def _is_all_read(process: Process) -> bool:
    return not (process.exiting or process.unseen)


def _first(process: Process, now: float) -> Activity:
    return Activity(
        first=process, latest=process, first_seen_at=now, seen_at=now, idle_since=now, only_polls_since=now,
        cpu_sample=(now, process.cpu),
    )  # fmt: skip


def _after(before: Activity, process: Process, now: float) -> Activity:
    works = _is_working(before, process, now)
    changes: dict[str, object] = {}
    if works or _main_thread_woke(before.latest, process):
        changes["idle_since"] = now
    if works or process.sockets != before.latest.sockets:
        changes["only_polls_since"] = now
    if works or now >= before.cpu_sample[0] + 1:
        changes["cpu_sample"] = (now, process.cpu)
    if process.devices and _is_all_read(before.latest) and not before.latest.devices:
        changes["opened_gpu_at"] = now
    return before.but(latest=process, seen_at=now, has_worked=_has_worked(before, process), **changes)


def _is_working(before: Activity, process: Process, now: float) -> bool:
    """Returns whether it has worked since the last scan. What cannot be read counts as busy."""
    sampled_at, cpu = before.cpu_sample
    computes = process.cpu - cpu > BUSY_CPU_SHARE * max(now - sampled_at, 1)
    return computes or process.written > before.latest.written or process.waits_for_work or bool(process.unseen)


def _main_thread_woke(before: Process, process: Process) -> bool:
    if process.wakes is None:  # /proc does not say which thread ran.
        return process.cpu != before.cpu
    return process.wakes != before.wakes


def _has_worked(before: Activity, process: Process) -> bool:
    if before.has_worked or process.waits_for_work:
        return True
    return process.written > before.first.written or process.cpu > before.first.cpu + WORK_CPU_SECONDS
