"""A leftover gets SIGTERM, then time to act on it, and then SIGKILL. The first row that fits decides.

    A leftover that                                                 gets SIGTERM
    is a dead end (dead_ends.py), or a person has asked for its end at once
    took another user's GPU after its own job ended                 at once
    may have had a request to stop (stop_request.py)                when the grace is up
    handles SIGTERM and is no fork, and its owner crashed           at once
    has no GPU open, and only listens                               after 3 s
    has been idle ever since its owner ended (activity.py)          after 5 s
    is any other                                                    when the grace is up

Requests, work and idleness go by its whole family: an idle worker must not be ended under a trainer that is saving.

SIGKILL comes when the grace is up, and a dead end's after 1 s. What handles SIGTERM has at least 10 s after it.
"""

from __future__ import annotations

from gpuleash.kill import activity, family, owner
from gpuleash.kill.dead_ends import IDLE_SECONDS
from gpuleash.model import (
    DESCENT,
    END,
    EXEMPT,
    KILL,
    LONG_AGO,
    NEVER,
    TERM,
    TERM_ABOVE,
    Decision,
    Frozen,
    Key,
    Process,
    Signal,
    Snapshot,
    gpu_numbers,
)
from gpuleash.scan import gpus

SERVER_SECONDS = 3.0
TERM_TO_KILL_SECONDS = 1.0  # At least.
HANDLER_SECONDS = 10.0  # The same for a process that handles SIGTERM, unless the grace is shorter.
PASSING_ON_SECONDS = 0.25  # For a SIGTERM that a launcher passed on as it died to show in its child.
AFTER_HOLDERS_SECONDS = 3.0  # A log filter or torch_shm_manager can finish only once the GPU holders have gone.
NEXT_SCAN_SECONDS = 0.01


class Family(Frozen):
    finished_at: float
    is_forgotten_server: bool = False


class Timing:
    """It remembers the times that belong to no one process, or one that keeps changing its pid would never run out."""

    def __init__(self) -> None:
        self._holders_seen: dict[int | None, float] = {}  # By job.
        self._in_a_family_that_worked: set[Key] = set()  # The member that did the work may have exited since.
        self._overdue_since: dict[tuple[int, float], float] = {}  # By owner and end of grace: the first scan after it.

    def plan(self, decisions: list[Decision], snapshot: Snapshot) -> list[Signal]:
        """Returns the next signal for each leftover that is enforced."""
        leftovers = {each.process.pid: each for each in decisions if each.enforced}
        if not leftovers:
            return []
        for leftover in leftovers.values():
            self._remember(leftover, snapshot)
        families, given = self._families(decisions, snapshot), _users_of_gpus(snapshot)
        last_sigkill = max(_time_to_act_ends(each, snapshot) or LONG_AGO for each in leftovers.values())
        return [
            self._sigkill(each, last_sigkill, snapshot)
            or self._sigterm(each, families[pid], leftovers, given, snapshot)
            for pid, each in leftovers.items()
        ]

    def _families(self, decisions: list[Decision], snapshot: Snapshot) -> dict[int, Family]:
        """Returns, by pid, what its family's clock says."""
        inherited, found = family.inherited_sockets(snapshot), dict[int, Family]()
        for members in _grouped(decisions):
            keys = {each.process.key for each in members}
            has_worked = any(activity.has_worked(each.process, snapshot) for each in members)
            if has_worked or not keys.isdisjoint(self._in_a_family_that_worked):
                self._in_a_family_that_worked |= keys
                clock = Family(finished_at=NEVER)
            else:
                clock = _judge(members, inherited, snapshot)
            found.update({each.process.pid: clock for each in members})
        return found

    def _remember(self, leftover: Decision, snapshot: Snapshot) -> None:
        if leftover.devices and not snapshot.note(leftover.process, KILL):
            self._holders_seen[leftover.job] = snapshot.now
        if snapshot.now >= leftover.grace_ends:
            self._overdue_since.setdefault((leftover.owner_id, leftover.grace_ends), snapshot.now)

    def overdue_since(self, leftover: Decision) -> float:
        """Returns when this sweep first saw that the grace was up."""
        return self._overdue_since.get((leftover.owner_id, leftover.grace_ends), NEVER)

    @property
    def has_seen_a_grace_end(self) -> bool:
        return bool(self._overdue_since)

    def _sigkill(self, leftover: Decision, last_sigkill: float, snapshot: Snapshot) -> Signal | None:
        """Returns None for one that has yet to get its SIGTERM."""
        process = leftover.process
        if ours := snapshot.note(process, TERM):
            due = max(leftover.grace_ends, ours.time + _time_to_act(leftover, snapshot))
            due = min(due, max(leftover.dead_end_at, ours.time + TERM_TO_KILL_SECONDS))
        elif leftover.sigterm_at is not None:
            due = min(max(leftover.grace_ends, self._after_holders(leftover)), leftover.dead_end_at)
            due = max(due, leftover.sigterm_at + TERM_TO_KILL_SECONDS)
        elif process.exiting:  # No signal hurries it. SIGKILL starts the clock of a drain.
            due = leftover.grace_ends
        elif process.started > self.overdue_since(leftover) and not _is_a_program_with_a_handler(process):
            # It is a handler's helper, or keeps changing its pid. It goes with those that have had their SIGTERM.
            due = max(self.overdue_since(leftover) + TERM_TO_KILL_SECONDS, last_sigkill)
        else:
            return None
        return Signal(leftover=leftover, kind=KILL, due=due)

    def _sigterm(
        self,
        leftover: Decision,
        kin: Family,
        leftovers: dict[int, Decision],
        given: dict[int, set[int]],
        snapshot: Snapshot,
    ) -> Signal:
        above = [leftovers[each.pid] for each in snapshot.ancestors(leftover.process) if each.pid in leftovers]
        due = _after_its_launchers_turn(self._when_finished(leftover, kin), leftover, above, snapshot)
        if _takes_another_users_gpu(leftover, given, snapshot):
            due = LONG_AGO
        return Signal(leftover=leftover, kind=TERM, due=min(due, leftover.dead_end_at))

    def _when_finished(self, leftover: Decision, kin: Family) -> float:
        if leftover.asked_for or leftover.missed_request:
            return LONG_AGO
        if leftover.owner_crashed and _is_a_program_with_a_handler(leftover.process):
            return self._after_holders(leftover)
        due = min(kin.finished_at, leftover.grace_ends)
        return due if kin.is_forgotten_server else max(due, self._after_holders(leftover))

    def _after_holders(self, leftover: Decision) -> float:
        """Returns the earliest time for its signal.

        What holds no GPU may be taking the output of the job's holders, so it outlasts them by a little.
        """
        if leftover.devices:
            return LONG_AGO
        wait = min(AFTER_HOLDERS_SECONDS, leftover.settings.grace_seconds)
        return self._holders_seen.get(leftover.job, LONG_AGO) + wait


def _is_a_program_with_a_handler(process: Process) -> bool:
    """Returns whether it handles SIGTERM and is no fork. A fork may only have inherited its maker's."""
    return bool(process.handles_term) and not process.forked


def _time_to_act(leftover: Decision, snapshot: Snapshot) -> float:
    """Returns the least time from its SIGTERM to its SIGKILL."""
    seconds = min(HANDLER_SECONDS, leftover.settings.grace_seconds) if leftover.process.handles_term is not False else 0
    if leftover.owner.kind == owner.HIDDEN_TASK:  # Slurm drains the node if it stays.
        seconds = min(seconds, snapshot.occasion.seconds_to_drain or 0)
    return max(seconds, TERM_TO_KILL_SECONDS)


def _time_to_act_ends(leftover: Decision, snapshot: Snapshot) -> float | None:
    """Returns None for one that has had no SIGTERM."""
    sigterm = snapshot.note(leftover.process, TERM)
    return sigterm.time + _time_to_act(leftover, snapshot) if sigterm else None


def _after_its_launchers_turn(due: float, leftover: Decision, above: list[Decision], snapshot: Snapshot) -> float:
    """Returns when its SIGTERM is due, or NEVER while a launcher above it has yet to get one.

    A launcher such as torchrun passes its SIGTERM on, so the top of a tree gets one first, and alone.
    """
    theirs = snapshot.note(leftover.process, TERM_ABOVE)
    launchers_turns = list(filter(None, (_time_to_act_ends(each, snapshot) for each in above)))
    if theirs is None:
        waits_for_its_launcher = launchers_turns or any(each.process.handles_term is not False for each in above)
        return NEVER if waits_for_its_launcher else due
    if launchers_turns:  # It may have had the signal, or may yet.
        return max(leftover.grace_ends, *launchers_turns)
    if activity.of(leftover.process, snapshot).idle_since > theirs.time:  # It has woken since, so it may have had it.
        return max(leftover.grace_ends, theirs.time + _time_to_act(leftover, snapshot))
    return max(due, theirs.time + PASSING_ON_SECONDS)


def _users_of_gpus(snapshot: Snapshot) -> dict[int, set[int]]:
    """Returns, by GPU, the uids whose running jobs are known to have been given it."""
    users: dict[int, set[int]] = {}
    for running in owner.running_jobs(snapshot).values():
        for gpu in gpus.given_to_job(running.job, snapshot) or ():
            users.setdefault(gpu, set()).add(running.uid)
    return users


def _takes_another_users_gpu(leftover: Decision, given: dict[int, set[int]], snapshot: Snapshot) -> bool:
    """Returns whether it opened a GPU of another user's job after its own job had ended.

    Such as a `python train.py &` that was still importing when its job ended.
    """
    process = leftover.process
    if leftover.ended != owner.JOB or not process.devices or _opened_its_gpu_at(process, snapshot) <= leftover.since:
        return False
    return any(given.get(gpu, set()) - {process.uid} for gpu in gpu_numbers(leftover.pins))


def _opened_its_gpu_at(process: Process, snapshot: Snapshot) -> float:
    """Returns the earliest that it can have, or when it was seen to.

    A fork or a holder's child may only have inherited it.
    """
    inherited = process.forked or any(above.devices for above in snapshot.ancestors(process))
    return max(activity.of(process, snapshot).opened_gpu_at, LONG_AGO if inherited else process.started)


def _grouped(decisions: list[Decision]) -> list[list[Decision]]:
    """Returns the families.

    Each is of one job. What that job still keeps can be part of one, and a running task cannot.
    """
    by_job: dict[int | None, dict[int, Decision]] = {}
    for each in decisions:
        if each.action == END or each.evidence not in (EXEMPT, DESCENT):
            by_job.setdefault(each.job, {})[each.process.pid] = each
    return [
        [members[process.pid] for process in group]
        for members in by_job.values()
        for group in family.families([each.process for each in members.values()])
    ]


def _judge(members: list[Decision], inherited: set[int], snapshot: Snapshot) -> Family:
    """Returns when a family that has done no work is finished."""
    processes = [each.process for each in members]
    if any(each.may_have_had_request or each.sigterm_at is not None for each in members):
        return Family(finished_at=NEVER)
    if family.has_a_connection(processes, inherited, snapshot):
        return Family(finished_at=NEVER)
    if _only_listens(members, snapshot):
        only_polls_since = max(activity.of(each, snapshot).only_polls_since for each in processes)
        return Family(finished_at=only_polls_since + SERVER_SECONDS, is_forgotten_server=True)
    return Family(finished_at=_idle_for_long_enough_at(processes, snapshot))


def _only_listens(members: list[Decision], snapshot: Snapshot) -> bool:
    return any(family.listens(each.process, snapshot) for each in members) and not any(each.devices for each in members)


def _idle_for_long_enough_at(processes: list[Process], snapshot: Snapshot) -> float:
    """Returns when they will all have been idle for long enough, or NEVER.

    A thread that waits for a CPU may be about to work, or only to wake. The next scan will show which.

    One that is blocked writing to a pipe waits for its reader, and so is idle only if that is in the family.
    """
    read_here = family.read_by(processes)
    if not all(each.blocked_writing <= read_here for each in processes):
        return NEVER
    times = [activity.idle_ever_since(each, snapshot) for each in processes]
    at = max(NEVER if time is None else time for time in times) + IDLE_SECONDS
    return max(at, snapshot.now + NEXT_SCAN_SECONDS) if any(each.running for each in processes) else at
