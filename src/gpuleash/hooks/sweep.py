"""A sweep: one run of the loop for a hook or a command, with all that goes on around it."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from typing import NamedTuple

from gpuleash.hooks import questions, table, tidy, wait
from gpuleash.kill import activity, dead_ends, loop, owner, rule
from gpuleash.model import CANNOT_SEE, END, NEVER, SPARE, Decision, Key, Signal, Snapshot, Turn
from gpuleash.node import deadline, proc, records, slurmd
from gpuleash.node.examine import TOO_LARGE
from gpuleash.node.history import LOGGED
from gpuleash.report import describe, health
from gpuleash.report.describe import Entry
from gpuleash.report.log import Event, Log
from gpuleash.report.reporter import Reporter
from gpuleash.scan import gpus
from gpuleash.scan.full import FullScan
from gpuleash.scan.quick import QuickScan

REFUSE_JOB = 3  # The one exit code that the Prolog passes on to Slurm.
TURN_SECONDS = 50.0  # The deadline for one scan and all that follows from it.
SPARE_SECONDS = 80.0  # A hook keeps its caller for at most GraceSeconds + KillWaitSeconds + this.
UNSETTLED_SECONDS = 3.0  # How long to keep looking for a process that may have slipped past.
WATCHING_PAUSE = 1.0  # While there is nothing to signal.


class Result(NamedTuple):
    entries: list[Entry]  # The decisions, for a sweep that a person runs.
    events: list[Event]
    left: int  # Processes that it should have ended, and are still there.
    decisions: Sequence[Decision] = ()  # On what is there at the end.
    snapshot: Snapshot | None = None


class Sweep(loop.Caller):
    def __init__(self, quick: QuickScan, caller: deadline.Caller) -> None:
        hook = quick.known.hook
        self._caller = caller
        self.log = Log(quick.known.settings, hook.node, hook.name, hook.writes)
        quick.known = quick.known.but(waiting_job=hook.job if hook.precedes_work else None)
        self.full = FullScan(quick, self.log.notice)
        self._is_a_command = hook.waits_for == table.EVERYTHING
        self._reporter = Reporter(hook, self.full.history, self.full.nvml, self.log, keeps_entries=self._is_a_command)
        self._next: Snapshot | None = None  # A scan that the loop has yet to get.
        self._turns: list[Turn] = []  # The latest, after the first if the hook sets the gauges.
        self._waited_for: dict[Key, Decision] = {}
        self._last_in_the_way = self._last_awaited = NEVER
        self._survivors: set[Key] = set()
        self._exit_code = 0
        self._slurmd = slurmd.Caller()

    def run(self, first: Snapshot | None = None) -> Result:
        """`first` is a quick scan that has only just been made."""
        gc.enable()
        self.allow(TURN_SECONDS)
        ending = loop.Loop(self, self.full.history)
        try:
            if (
                first
                and first.hook.ends
                and any(first.occasion.has_just_ended(each) and each.devices for each in first.processes.values())
            ):
                self._start_nvml()  # It is sure to be needed.
            self._next = self.ask_controller(self.full.scan(first))
            ending.run()
            return self._finish(ending.refused)
        finally:
            self.full.nvml.close()
            self.log.publish()

    def ask_controller(self, snapshot: Snapshot) -> Snapshot:
        """Returns the snapshot or, if there was anything to ask, a new one with the answers."""
        hook, quick = snapshot.hook, self.full.quick
        if not hook.unmarked:
            return snapshot
        decisions = [each for each in rule.decide(snapshot) if each.settings.mode != "off"]
        jobs, uids = questions.jobs_to_ask_about(decisions, snapshot), questions.users_to_ask_about(decisions, snapshot)
        if not (jobs or uids):
            return snapshot
        jobs.update([hook.job] if uids and hook.closes_job and hook.job else [])
        quick.known = self.full.squeue.ask(jobs, uids, quick.known)
        return self.full.scan()

    def allow(self, seconds: float) -> None:
        """Move the deadline, as for a person's answer."""
        self._caller.allow(seconds)

    # What the loop calls

    def scan(self) -> Snapshot:
        self.allow(TURN_SECONDS)
        if self._turns and not self.full.squeue.failed and (jobs := questions.jobs_that_may_be_ending(self._turns[-1])):
            self.full.quick.known = self.full.squeue.ask(jobs, set(), self.full.quick.known)
        snapshot, self._next = self._next or self.full.scan(), None
        return snapshot

    def with_gpu_memory(self, snapshot: Snapshot, decisions: Sequence[Decision]) -> Snapshot:
        if self.full.nvml.was_opened or not any(_needs_nvml(each, snapshot) for each in decisions):
            return snapshot
        self._start_nvml()
        return self.full.with_gpu_memory(snapshot)

    def _start_nvml(self) -> None:
        self.full.nvml.open()
        describe.get_ready()  # Meanwhile.
        self.full.nvml.first()

    def reread(self, snapshot: Snapshot) -> Snapshot:
        return self.full.reread(snapshot)

    def take_note(self, turn: Turn) -> None:
        self._reporter.take_note(turn)

    def before_signals(self, turn: Turn) -> None:
        self._reporter.before_signals(turn)

    def announce(self, due: Sequence[Signal], turn: Turn) -> None:
        self._reporter.job_output.announce(due, turn, self.in_background)

    def after_signals(self, turn: Turn) -> float | None:
        snapshot, hook = turn.snapshot, turn.snapshot.hook
        self._turns = [*self._turns[:1], turn] if hook.resumes else [turn]
        self.full.quick.running_jobs_sought = _jobs_to_keep_watching(turn)
        pinning = {each.leftover.owner_id for each in turn.awaited if wait.may_pin(each.leftover, snapshot)}
        self._reporter.after_signals(turn, pinning)
        self._deal_with_survivors(turn)
        in_the_way = [each.leftover for each in turn.awaited if wait.is_in_the_way(each, snapshot)]
        undecided = [
            each for each in turn.decisions if wait.may_soon_free_its_gpus(each, self.full.nvml.is_awaited, snapshot)
        ]
        if not (self._caller.released or self._is_a_command):
            self._hold_or_release(in_the_way, undecided, turn)
        if snapshot.now > hook.time + hook.seconds:
            return None
        if self._has_work_left(in_the_way, turn) or any(each.use for each in undecided):
            return self._pause_at_work(turn)
        return WATCHING_PAUSE if self._has_reason_to_watch(turn) else None

    # When the caller goes on

    def _hold_or_release(self, in_the_way: list[Decision], undecided: list[Decision], turn: Turn) -> None:
        snapshot, hook = turn.snapshot, turn.snapshot.hook
        self._waited_for.update({each.process.key: each for each in in_the_way if each.devices or each.pins})
        if in_the_way or self._last_in_the_way == NEVER:
            self._last_in_the_way = snapshot.now
        slipping = hook.waits_for != table.NOTHING and _may_have_missed_one(snapshot, self._last_in_the_way)
        may_be_in_the_way = hook.precedes_work and any(
            gpus.is_on_the_callers_gpus(each, snapshot) for each in undecided
        )
        unfinished = bool(in_the_way) or may_be_in_the_way
        must_wait = unfinished or slipping or turn.put_off or self._reporter.holds_up_the_caller(self._waited_for, turn)
        if must_wait and snapshot.now < wait.latest_release(snapshot) and not self._holds_up_slurmds_stop(snapshot):
            return self._reporter.job_output.of_waiting(in_the_way, snapshot)
        self._reporter.at_release(unfinished, list(self._waited_for.values()), owner.running_jobs(snapshot), turn)
        self._tidy(turn)
        self._caller.release(self._exit_code)
        self.in_background = True
        self.full.quick.known = self.full.quick.known.but(waiting_job=None)

    def _holds_up_slurmds_stop(self, snapshot: Snapshot) -> bool:
        """A slurmd that is stopping waits for its Prologs and Epilogs, and meanwhile every job's srun fails."""
        hook = snapshot.hook
        return (hook.opens_job or hook.closes_job) and snapshot.now > hook.time + 1 and self._slurmd.is_stopping()

    def _pause_at_work(self, turn: Turn) -> float:
        """It does not sleep past the time to let the caller go on, or a step would end before its user is told."""
        snapshot = turn.snapshot
        if self._caller.released and turn.awaited and not any(map(loop.is_coming, turn.awaited)):
            return WATCHING_PAUSE
        until_release = NEVER if self._caller.released else wait.latest_release(snapshot) - proc.now()
        return loop.USUAL_PAUSE if snapshot.settled and until_release > loop.USUAL_PAUSE else loop.SHORTEST_PAUSE

    # When the sweep is over

    def _has_work_left(self, in_the_way: list[Decision], turn: Turn) -> bool:
        awaited = in_the_way or any(
            self._stays_until_it_has_gone(each.leftover, turn.snapshot) for each in turn.awaited
        )
        if awaited or self._last_awaited == NEVER:
            self._last_awaited = turn.snapshot.now
        if awaited or not (self._caller.released or self._is_a_command):
            return True
        if self._reporter.is_busy(turn) or _awaits_a_dead_end(turn) or _is_still_reading(turn):
            return True
        return _may_have_missed_one(turn.snapshot, self._last_awaited)

    def _stays_until_it_has_gone(self, leftover: Decision, snapshot: Snapshot) -> bool:
        """Returns whether this sweep is the one to stay with the leftover. Otherwise another has its lock."""
        hook, history = snapshot.hook, self.full.history
        if leftover.since == NEVER and hook.looks_at != table.ITS_STEP:  # Its step's own hook stays with it.
            return False
        if leftover.owner_id in history.locked:
            return True
        if leftover.job != hook.job:
            return False
        may_have_to_drain = hook.drains and bool(leftover.devices)
        return may_have_to_drain or not history.get(leftover.process.key, LOGGED[True])

    def _has_reason_to_watch(self, turn: Turn) -> bool:
        return not self._is_a_command and (
            any(_is_worth_watching(each, turn.snapshot) for each in turn.decisions)
            or any(_audit_has_yet_to_see(each, turn.snapshot) for each in turn.owned)
        )

    def _deal_with_survivors(self, turn: Turn) -> None:
        if self._survivors.issuperset(each.process.key for each in turn.survivors):
            return
        from gpuleash.kill import drain  # It brings in subprocess.

        self._survivors.update(each.process.key for each in turn.survivors)
        self._reporter.events.survivors(turn.survivors, turn.snapshot)
        snapshot, hook = turn.snapshot, turn.snapshot.hook
        by_node: dict[str, list[Decision]] = {}  # Several slurmds can share one machine.
        for survivor in filter(drain.is_grounds, turn.survivors) if hook.drains else ():
            by_node.setdefault((survivor.step and survivor.step.node) or hook.node, []).append(survivor)
            if hook.opens_job and hook.gpus and gpus.is_on_the_callers_gpus(survivor, snapshot):
                self._exit_code = REFUSE_JOB
        for node, survivors in by_node.items():
            drain.drain(survivors, node, snapshot, self.full.squeue.controller, self.log.record)

    def _finish(self, refused: set[Key]) -> Result:
        first, last = self._turns[0], self._turns[-1]
        snapshot, hook, walk = last.snapshot, last.snapshot.hook, self.full.quick.walk
        self._reporter.finish(last)
        health.say_what_was_missed(snapshot, walk, refused, self.log)
        if hook.resumes:
            self._reporter.of_health(first, last, owner.running_jobs(first.snapshot), walk.denied)
            self._resume(snapshot)
            self.full.find_gpu_order()  # A clean Prolog needs it, and cannot afford to find out.
        self.full.nvml.close()
        self.log.publish()
        self._tidy(last)
        if hook.unmarked and hook.writes:
            records.remove_drafts()
        return Result(
            self._reporter.entries(), self.log.events, sum(map(loop.is_coming, last.planned)), last.decisions, snapshot
        )

    def _resume(self, snapshot: Snapshot) -> None:
        every = (snapshot.settings, *snapshot.settings.partitions.values())
        if any(each.mode == "enforce" and each.drain for each in every) and not snapshot.hook.dry_run:
            from gpuleash.kill import drain

            drain.resume(snapshot, self.full.squeue.controller, self.log.record)

    def _tidy(self, turn: Turn) -> None:
        snapshot, quick = turn.snapshot, self.full.quick
        unfinished = {each.step.id for each in turn.decisions if each.step and (each.enforced or each.use)}
        complete = snapshot.settled and not quick.walk.denied and not snapshot.settings.is_off
        tidy.tidy(snapshot, quick.sought, complete, unfinished)


def _needs_nvml(decision: Decision, snapshot: Snapshot) -> bool:
    """Returns whether the decision, or what is said of it, depends on which GPUs the process pins."""
    hook = snapshot.hook
    if decision.settings.mode == "off":
        return False
    if decision.action == END or decision.use:
        return bool(decision.process.devices or (decision.process.exiting and decision.pins))
    if decision.action == CANNOT_SEE:
        return decision.job is not None and hook.unmarked
    if not decision.process.devices:  # One that is exiting may have held the GPU of the job that starts.
        starts_on_a_gpu = hook.precedes_work and bool(snapshot.callers_indexes)
        return decision.process.exiting and decision.job is None and starts_on_a_gpu
    if hook.watches_orphans:  # NVML may show that a worker has a context of its own.
        return decision.is_dead_ranks_worker
    is_a_users = decision.job is not None or snapshot.is_a_person(decision.process.uid)
    is_named = hook.closes_step or hook.waits_for == table.EVERYTHING  # To its user, with its GPUs.
    return is_a_users and (is_named or (hook.precedes_work and bool(snapshot.callers_indexes)))


def _jobs_to_keep_watching(turn: Turn) -> set[int | None]:
    """After its first scan, a command passes over the running jobs in which it has nothing to end."""
    asked = turn.snapshot.hook.request is not None  # Its user is told of the orphans that it leaves.
    jobs = {each.job for each in turn.decisions if each.action == END or (asked and each.process.devices)}
    return jobs | {each.job for each in _workers_in_doubt(turn)}


def _workers_in_doubt(turn: Turn) -> list[Decision]:
    """Returns the dead ranks' workers that this hook takes as soon as they are shown to be dead ends."""
    workers = filter(rule.is_a_running_steps_worker, turn.decisions)
    return [each for each in workers if rule.counts_dead_ranks(each, turn.snapshot)]


def _may_have_missed_one(snapshot: Snapshot, last_found_at: float) -> bool:
    return not snapshot.settled and snapshot.now <= last_found_at + UNSETTLED_SECONDS


def _is_still_reading(turn: Turn) -> bool:
    """Returns whether a process of the hook's job has so many fds that reading them takes several scans."""
    hook = turn.snapshot.hook
    large = (each for each in turn.decisions if each.process.unseen == TOO_LARGE and each.job == hook.job)
    return any(turn.snapshot.now < hook.time + each.settings.kill_wait_seconds + SPARE_SECONDS for each in large)


def _awaits_a_dead_end(turn: Turn) -> bool:
    """Returns whether a process that this hook would end as a dead end is taking a while to show what it is."""
    hook = turn.snapshot.hook
    if turn.snapshot.now > hook.time + 2 * dead_ends.IDLE_SECONDS:
        return False
    if hook.request:
        spared = (
            each
            for each in turn.decisions
            if each.action != END and each.process.key in hook.request.chosen_if_dead_ends
        )
        return any(turn.snapshot.now < each.dead_end_at < NEVER for each in spared)
    return any(hook.watches_orphans or each.dead_end_at < NEVER for each in _workers_in_doubt(turn))


def _is_worth_watching(decision: Decision, snapshot: Snapshot) -> bool:
    """Returns whether to stay in the background for the sake of a process that is spared as things stand."""
    hook = snapshot.hook
    if decision.action != SPARE or decision.job != hook.job:
        return False
    if decision.use:  # When the step or task that uses it ends, no hook may start.
        return (
            hook.looks_at == table.ITS_STEP
            and decision.jobs == (hook.job,)
            and hook.job in owner.running_jobs(snapshot)
        )
    # Under Scope=gpu, it may be a run that has yet to open its GPU.
    return hook.closes_job and decision.is_out_of_scope and snapshot.now < hook.time + decision.settings.grace_seconds


def _audit_has_yet_to_see(leftover: Decision, snapshot: Snapshot) -> bool:
    """An audit tells the admin which leftovers were working, so it watches each for as long as enforcing would."""
    if leftover.enforced or leftover.job != snapshot.hook.job or activity.has_worked(leftover.process, snapshot):
        return False
    return snapshot.now < min(leftover.dead_end_at, snapshot.hook.time + dead_ends.IDLE_SECONDS)
