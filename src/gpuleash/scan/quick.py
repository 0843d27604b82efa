"""The scan that every hook makes, of records and processes. On a clean node it is all, so its imports stay light."""

from __future__ import annotations

import os

from gpuleash.model import TRESPASS, Hook, Job, Process, Records, Settings, Snapshot, Step
from gpuleash.node import accounts, proc, records
from gpuleash.scan.occasion import seen_by
from gpuleash.scan.walk import Walk

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection

    from gpuleash.node.examine import Examiner
    from gpuleash.scan.surroundings import Surroundings

MOST_NEIGHBOURS = 32


class QuickScan:
    """`looks_at` picks the steps. `told` is what slurmd has just said of a job, even if that could not be recorded."""

    def __init__(
        self, hook: Hook, settings: Settings, looks_at: Callable[[Step, Snapshot], bool], told: Job | None = None
    ) -> None:
        self.known = seen_by(hook, Snapshot(now=hook.time, hook=hook, settings=settings, uid_min=accounts.uid_min()))
        self._looks_at, self._told = looks_at, told
        self.walk = Walk()
        self.sought: frozenset[int] = frozenset()  # The steps that the last scan looked at.
        self.running_jobs_sought: set[int | None] | None = None  # Once it is set, other running steps are passed over.
        self._examiner: Examiner | None = None
        self._surroundings: Surroundings | None = None
        self._earlier: dict[int, Process] = {}  # What the last scan found.

    def learn(self, **facts: object) -> None:
        """Take in more fields of the hook."""
        self.known = seen_by(self.known.hook.but(**facts), self.known)

    def read_records(self, snapshot: Snapshot) -> Snapshot:
        """Returns the snapshot, with the records as they are now."""
        recorded = records.load()
        recorded = recorded.but(steps=_steps(recorded, snapshot.hook), jobs=_jobs(recorded, self._told, snapshot.hook))
        live = frozenset(step.id for step in recorded.steps.values() if _is_live(step, recorded, snapshot.hook))
        return snapshot.but(records=recorded, live=live)

    def scan(self) -> Snapshot:
        """Records are read before /proc, so that whatever counts as over was over before the scan."""
        snapshot, hook, walk = self.read_records(self.known), self.known.hook, self.walk
        steps = snapshot.records.steps
        everything = hook.looks_at_tasks and self.running_jobs_sought is None
        self.sought = frozenset(step.id for step in steps.values() if self._seeks(step, snapshot))
        self._find(snapshot, everything)
        processes = self._examine(snapshot, everything) if walk.found or self._examiner else {}
        settled = walk.complete and not self._one_is_slipping_away(processes, snapshot)
        self._earlier = processes
        snapshot = snapshot.but(devices=self._examiner.device_names) if self._examiner else snapshot
        return snapshot.but(now=proc.now(), processes=processes, tree={**walk.tree, **processes}, settled=settled)

    def _find(self, snapshot: Snapshot, everything: bool) -> None:
        hook, steps = snapshot.hook, snapshot.records.steps
        seeks_unmarked = self._seeks_unmarked if hook.unmarked or hook.after_sigkill else None
        self.walk.run(steps, self.sought, snapshot.live, seeks_unmarked, everything, _neighbours(snapshot))
        if hook.glances_first:
            self.walk.narrow_to(self._around_the_holders(snapshot))

    def _seeks(self, step: Step, snapshot: Snapshot) -> bool:
        if snapshot.hook.needs_the_controller and snapshot.hook.only_uid != step.uid:
            return False
        if step.id in snapshot.live and snapshot.hook.looks_at_tasks:
            return self.running_jobs_sought is None or step.job in self.running_jobs_sought
        return self._looks_at(step, snapshot)

    def _seeks_unmarked(self, uid: int) -> bool:
        """Hooks leave the fds of system daemons unread: nothing in the rule could end them."""
        hook = self.known.hook
        if hook.needs_the_controller:
            return uid == hook.only_uid
        return hook.daemons or self.known.is_a_person(uid)

    def _around_the_holders(self, snapshot: Snapshot) -> Collection[int]:
        """What an ended step has left, or a sweep has taken note of, is looked at whether it holds a GPU or not."""
        from gpuleash.node.gpus import Devices
        from gpuleash.scan.surroundings import Surroundings

        self._surroundings = self._surroundings or Surroundings(Devices(snapshot.settings.devices))
        found, noted = self.walk.found, {name.partition(".")[0] for name in records.names("claims")}
        left = (pid for pid, each in found.items() if snapshot.marked_step(each) and each.step_id not in snapshot.live)
        return self._surroundings.narrow(found, {*left, *(pid for pid in found if str(pid) in noted)})

    def _examine(self, snapshot: Snapshot, everything: bool) -> dict[int, Process]:
        from gpuleash.node.examine import Examiner

        self._examiner = self._examiner or Examiner(snapshot.settings.devices)
        steps = snapshot.records.steps
        reads_running_jobs = snapshot.hook.request or snapshot.hook.watches_orphans or everything
        passed_over = frozenset(() if reads_running_jobs else (steps[id].job for id in snapshot.live))
        # A daemon may hand a later job's environment to what it starts for that job.
        reads_all = everything or len({step.job for step in steps.values()} | set(snapshot.records.jobs)) > 1
        examined = self._examiner.examine(
            self.walk.found.values(), lambda process: reads_all or not snapshot.marked_step(process), passed_over
        )
        return {pid: _with_its_cgroups_job(each, snapshot.records) for pid, each in examined.items()}

    def _one_is_slipping_away(self, examined: dict[int, Process], snapshot: Snapshot) -> bool:
        """Returns whether a process of what has ended began to exit during this scan.

        It may have left a child unseen.
        """
        for process in self.walk.found.values():
            its_step_has_ended = snapshot.marked_step(process) and process.step_id not in snapshot.live
            began_to_exit = _began_to_exit(self._earlier.get(process.pid), examined.get(process.pid))
            if began_to_exit and (its_step_has_ended or snapshot.occasion.has_just_ended(process)):
                return True
        return False


def _with_its_cgroups_job(process: Process, recorded: Records) -> Process:
    """A cgroup is named job_N or, from Slurm 26.05, by the job's SLUID. One that names no job is no evidence."""
    if not process.cgroup:
        return process
    if (number := process.cgroup.removeprefix("job_")).isdecimal():
        return process.but(job=int(number))
    named = (job.job for job in recorded.every_job() if job.sluid == process.cgroup)
    return process.but(job=job) if (job := next(named, None)) else process.but(cgroup="")


def _began_to_exit(before: Process | None, now: Process | None) -> bool:
    return now is None or (now.exiting and not (before and before.exiting and before.key == now.key))


def _steps(recorded: Records, hook: Hook) -> dict[int, Step]:
    steps = dict(recorded.steps)
    if hook.closes_step and (own := steps.get(hook.step or 0)) and own.ended is None:  # The shim could not write it.
        steps[own.id] = own.but(ended=hook.time)
    for step in steps.values():  # On newer Slurm, the shim may find no name in a step's environment.
        if not step.user and (job := recorded.job(step.job)) and job.uid == step.uid:
            steps[step.id] = step.but(user=job.user)
    return steps


def _jobs(recorded: Records, told: Job | None, hook: Hook) -> dict[int, tuple[Job, ...]]:
    jobs = dict(recorded.jobs)
    if told is None:
        return jobs
    written = recorded.job(told.job, told.node)
    if not (written and (written.began or 0) > hook.time):  # Unless the job has begun again since.
        jobs[told.job] = (told, *(job for job in jobs.get(told.job, ()) if job.node != told.node))
    return jobs


def _is_live(step: Step, recorded: Records, hook: Hook) -> bool:
    if step.ended is not None:
        return False
    if hook.only_uid is not None:  # Under hidepid=, a user cannot see any slurmstepd.
        return proc.is_alive(*step.stepd) or not os.access("/proc/1/stat", os.R_OK)
    return proc.is_alive(*step.stepd) and not _was_given_up(step, recorded.job(step.job, step.node))


def _was_given_up(step: Step, job: Job | None) -> bool:
    """slurmstepd gives up on an unkillable step by removing its socket, which lets the Epilog run."""
    had_epilog = job is not None and (job.ended or 0) > step.born
    return had_epilog and bool(step.socket) and not os.path.lexists(step.socket)


def _neighbours(snapshot: Snapshot) -> list[int]:
    """Before a job gets GPUs, who may be on them: those that were found so, and the top few programs of other jobs."""
    if not (snapshot.hook.precedes_work and snapshot.callers_indexes):
        return []
    known = [int(name.partition(".")[0]) for name in records.names("claims") if name.endswith(TRESPASS)]
    return known + _top_of_other_jobs(snapshot)


def _top_of_other_jobs(snapshot: Snapshot) -> list[int]:
    others = (step for step in map(snapshot.records.steps.__getitem__, snapshot.live) if step.job != snapshot.hook.job)
    pids = [pid for step in others for pid in proc.children(step.stepd[0]) if proc.mark_of(pid)]
    for pid in pids:
        pids += proc.children(pid) if len(pids) < MOST_NEIGHBOURS else ()
    return pids[:MOST_NEIGHBOURS]
