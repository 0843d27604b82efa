"""A dead end is a fork that can never go on. Its maker is gone, and it is in a group of which one is blocked on a pipe
that only they hold, while the rest wait for that one. Both ends of a pipe show nothing: every CUDA process has such.

A DataLoader's workers end up so when their rank dies. One is blocked writing to the queue of results, of which each
inherited both ends, and the others wait for that queue's lock.
"""

from __future__ import annotations

from gpuleash.kill import activity, family
from gpuleash.model import LONG_AGO, Process, Snapshot
from gpuleash.scan import gpus

THREADS_SECONDS = 0.25  # Of idleness, to show that its other threads do nothing either.
IDLE_SECONDS = 5.0  # The same, where there is any more doubt than that.


def find(snapshot: Snapshot) -> dict[int, float]:
    """Returns, by pid, when each dead end will have been shown to be one, if nothing changes."""
    inherited = family.inherited_sockets(snapshot)
    stuck = {pid: each for pid, each in snapshot.processes.items() if _is_blocked_fork(each, inherited, snapshot)}
    while may_go_on := _those_that_others_can_unblock(stuck, snapshot):
        stuck = {pid: each for pid, each in stuck.items() if pid not in may_go_on}
    found: dict[int, float] = {}
    for members in family.families(stuck.values()):
        found |= _when_shown(members, snapshot)
    return found


def _when_shown(group: list[Process], snapshot: Snapshot) -> dict[int, float]:
    pipe_is_full = any(member.blocked_writing for member in group)
    if not (pipe_is_full or any(member.blocked_reading for member in group)):
        return {}
    shown_at = max(_shown_at(member, pipe_is_full, snapshot) for member in group)
    return dict.fromkeys((member.pid for member in group), shown_at)


def _is_blocked_fork(process: Process, inherited: set[int], snapshot: Snapshot) -> bool:
    if not process.forked or process.unseen or process.sleeps:
        return False
    if activity.has_worked(process, snapshot) and not process.main_is_blocked:  # One thread waits, and it works on.
        return False
    return bool(process.blocked_writing) or _waits_on_its_makers_queue(process, inherited, snapshot)


def _waits_on_its_makers_queue(process: Process, inherited: set[int], snapshot: Snapshot) -> bool:
    """Returns whether it waits for a pipe or a lock, has both ends of a pipe, and has nothing of its own that could
    wake it.
    """
    if not (process.blocked_reading or process.waits_for_lock) or not process.reads & process.writes:
        return False
    return not (process.leads_session or gpus.has_own_context(process, snapshot)) and not family.has_a_connection(
        [process], inherited, snapshot
    )


def _those_that_others_can_unblock(stuck: dict[int, Process], snapshot: Snapshot) -> set[int]:
    """Returns the pids among `stuck` that may be waiting for a process which is not among them."""
    if not stuck:
        return set()
    others = [process for pid, process in snapshot.processes.items() if pid not in stuck]
    # The other end of a pipe that nobody here holds is with a process that was not scanned, such as slurmstepd.
    never_read = family.read_by(stuck.values()) - family.read_by(others)
    never_written = family.written_by(stuck.values()) - family.written_by(others)
    blocked_for_good = {pid for pid, each in stuck.items() if _waits_only_on(each, never_read, never_written)}
    return (stuck.keys() - blocked_for_good) | _with_a_live_relative(stuck, others, snapshot)


def _waits_only_on(process: Process, never_read: set[int], never_written: set[int]) -> bool:
    if process.blocked_writing or process.blocked_reading:
        return process.blocked_writing <= never_read and process.blocked_reading <= never_written
    return not (process.reads & process.writes).isdisjoint(never_read)  # The lock is that of one of its queues.


def _with_a_live_relative(stuck: dict[int, Process], others: list[Process], snapshot: Snapshot) -> set[int]:
    """Returns the pids whose maker or child is not stuck, or in whose session is a process that cannot be read."""
    parents = {other.ppid for other in others if not other.exiting}
    unread = {(other.uid, other.session) for other in others if other.unseen}
    found = set()
    for pid, process in stuck.items():
        maker = family.maker_of(process, snapshot)
        if pid in parents or (process.uid, process.session) in unread or (maker and maker.pid not in stuck):
            found.add(pid)
    return found


def _shown_at(process: Process, pipe_is_full: bool, snapshot: Snapshot) -> float:
    if process.threads == 1 and process.blocked_writing:
        return LONG_AGO
    idle_since = snapshot.now if process.running else activity.of(process, snapshot).idle_since
    is_plain = pipe_is_full and not activity.has_worked(process, snapshot)
    return idle_since + (THREADS_SECONDS if is_plain else IDLE_SECONDS)


def is_dead_ranks_worker(process: Process, snapshot: Snapshot) -> bool:
    """Returns whether an orphan is a fork that keeps another's CUDA context: it has nvidia-uvm open, and no context
    itself.
    """
    inherited_a_context = process.forked and "nvidia-uvm" in process.devices
    return inherited_a_context and not (
        process.leads_session or process.unseen or gpus.has_own_context(process, snapshot)
    )
