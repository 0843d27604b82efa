"""A leftover gets one SIGTERM, when it is finished or its grace is up, and then SIGKILL.

    A leftover that                                                       is finished
    is a dead end (dead_ends.py)                                          at once, or nearly. SIGKILL follows in 1 s
    opens a GPU after its job ended, which another user has been given    at once
    listens, has no connection, pins no memory and does no work           after 3 s
    has worked, has a connection, or may have had a request to stop       not before the grace is up
    is any other                                                          after 5 s of idleness

The last three go by its whole family: an idle worker must not be ended under a trainer that is saving.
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
        """The next signal for each leftover that is enforced."""
        leftovers = {each.process.pid: each for each in decisions if each.enforced}
        if not leftovers:
            return []
        for leftover in leftovers.values():
            self._remember(leftover, snapshot)
        families, given = self._families(decisions, snapshot), _users_of_gpus(snapshot)
        sigterms = filter(None, (snapshot.note(each.process, TERM) for each in leftovers.values()))
        last_sigterm = max((note.time for note in sigterms), default=LONG_AGO)
        return [
            self._sigkill(each, last_sigterm, snapshot)
            or self._sigterm(each, families[pid], leftovers, given, snapshot)
            for pid, each in leftovers.items()
        ]

    def _families(self, decisions: list[Decision], snapshot: Snapshot) -> dict[int, Family]:
        """By pid, what its family's clock says."""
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
        """When this sweep first saw that the grace was up."""
        return self._overdue_since.get((leftover.owner_id, leftover.grace_ends), NEVER)

    @property
    def has_seen_a_grace_end(self) -> bool:
        return bool(self._overdue_since)

    def _sigkill(self, leftover: Decision, last_sigterm: float, snapshot: Snapshot) -> Signal | None:
        """For one that has had its SIGTERM, or was born too late to get one."""
        if ours := snapshot.note(leftover.process, TERM):
            sigterm_at, latest = ours.time, leftover.grace_ends
        elif leftover.sigterm_at is not None:
            sigterm_at, latest = leftover.sigterm_at, max(leftover.grace_ends, self._after_holders(leftover))
        elif leftover.process.exiting:  # No signal hurries it. SIGKILL starts the clock of a drain.
            return Signal(leftover=leftover, kind=KILL, due=leftover.grace_ends)
        elif leftover.process.started > self.overdue_since(leftover):
            sigterm_at, latest = max(self.overdue_since(leftover), last_sigterm), LONG_AGO
        else:
            return None
        due = max(sigterm_at + TERM_TO_KILL_SECONDS, min(latest, leftover.dead_end_at))
        return Signal(leftover=leftover, kind=KILL, due=due)

    def _sigterm(
        self,
        leftover: Decision,
        kin: Family,
        leftovers: dict[int, Decision],
        given: dict[int, set[int]],
        snapshot: Snapshot,
    ) -> Signal:
        if leftover.missed_request:
            due = LONG_AGO
        elif kin.is_forgotten_server:
            due = min(kin.finished_at, leftover.grace_ends)
        else:
            due = max(min(kin.finished_at, leftover.grace_ends), self._after_holders(leftover))
        above = [each for each in snapshot.ancestors(leftover.process) if each.pid in leftovers]
        due = _after_its_launchers_turn(due, leftover, above, snapshot)
        if _takes_another_users_gpu(leftover, given, snapshot):
            due = LONG_AGO
        return Signal(leftover=leftover, kind=TERM, due=min(due, leftover.dead_end_at))

    def _after_holders(self, leftover: Decision) -> float:
        """What holds no GPU may be taking the output of the job's holders, so it outlasts them by a little."""
        if leftover.devices:
            return LONG_AGO
        wait = min(AFTER_HOLDERS_SECONDS, leftover.settings.grace_seconds)
        return self._holders_seen.get(leftover.job, LONG_AGO) + wait


def _after_its_launchers_turn(due: float, leftover: Decision, above: list[Process], snapshot: Snapshot) -> float:
    """A launcher such as torchrun passes its SIGTERM on, so the top of a tree gets one first, and alone."""
    theirs = snapshot.note(leftover.process, TERM_ABOVE)
    launcher_has_had_it = any(snapshot.note(each, TERM) for each in above)
    if theirs is None:
        launcher_comes_first = launcher_has_had_it or any(each.handles_term is not False for each in above)
        return max(leftover.grace_ends, snapshot.now) + TERM_TO_KILL_SECONDS if launcher_comes_first else due
    woke_since = activity.of(leftover.process, snapshot).idle_since > theirs.time
    if launcher_has_had_it or woke_since:  # It may have had the signal, or may yet.
        return max(leftover.grace_ends, theirs.time + TERM_TO_KILL_SECONDS)
    return max(due, theirs.time + PASSING_ON_SECONDS)


def _users_of_gpus(snapshot: Snapshot) -> dict[int, set[int]]:
    """By GPU, the uids whose running jobs are known to have been given it."""
    users: dict[int, set[int]] = {}
    for running in owner.running_jobs(snapshot).values():
        for gpu in gpus.given_to_job(running.job, snapshot) or ():
            users.setdefault(gpu, set()).add(running.uid)
    return users


def _takes_another_users_gpu(leftover: Decision, given: dict[int, set[int]], snapshot: Snapshot) -> bool:
    """Such as a `python train.py &` that was still importing when its job ended."""
    process = leftover.process
    if leftover.reason != "job-over" or not process.devices or _opened_its_gpu_at(process, snapshot) <= leftover.since:
        return False
    return any(given.get(gpu, set()) - {process.uid} for gpu in gpu_numbers(leftover.pins))


def _opened_its_gpu_at(process: Process, snapshot: Snapshot) -> float:
    """The earliest that it can have, or when it was seen to. A fork or a holder's child may only have inherited it."""
    inherited = process.forked or any(above.devices for above in snapshot.ancestors(process))
    return max(activity.of(process, snapshot).opened_gpu_at, LONG_AGO if inherited else process.started)


def _grouped(decisions: list[Decision]) -> list[list[Decision]]:
    """The families. Each is of one job. What that job still keeps can be part of one, and a running task cannot."""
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
    """When a family that has done no work is finished."""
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
    return any(family.listens(each.process, snapshot) for each in members) and not any(each.pins for each in members)


def _idle_for_long_enough_at(processes: list[Process], snapshot: Snapshot) -> float:
    """A thread that waits for a CPU may be about to work, or only to wake. The next scan will show which."""
    at = max(activity.of(each, snapshot).idle_since for each in processes) + IDLE_SECONDS
    return max(at, snapshot.now + NEXT_SCAN_SECONDS) if any(each.running for each in processes) else at
