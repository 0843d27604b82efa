"""The look that every hook takes. On a clean node it is all that runs, so its imports stay light."""

from __future__ import annotations

import os

from gpuleash.hooks import table as moments
from gpuleash.hooks.table import Moment
from gpuleash.model import Job, Key, Process, Snapshot, Step, gpu_numbers, is_ordinary, slurm_indexes
from gpuleash.node import accounts, proc, records
from gpuleash.scan.scan import Scan
from gpuleash.settings import Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuleash.node.examine import Examiner

MOST_NEIGHBOURS = 32
TRESPASS = "trespass"  # The claim on a running job's process that is on another's GPU.


class Observer:
    """`told` is what slurmd has just said of a job, which counts even if it could not be recorded."""

    def __init__(self, moment: Moment, settings: Settings, told: Job | None = None) -> None:
        self.known = Snapshot(now=moment.time, moment=moment, settings=settings, uid_min=accounts.uid_min())
        self._told = told
        self.scan = Scan()
        self.sought: frozenset[int] = frozenset()
        self.live_jobs_sought: set[int | None] | None = None  # None: all, at a moment that looks at running steps.
        self._examiner: Examiner | None = None
        self._bystanders: frozenset[Key] = frozenset()

    def read_records(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot, with the records as they are now."""
        moment, recorded, told = snapshot.moment, records.load(), self._told
        steps, jobs = dict(recorded.steps), dict(recorded.jobs)
        if moment.kind.closes_step and (own := steps.get(moment.step or 0)) and own.ended is None:
            steps[own.id] = own.but(ended=moment.time)
        if told and not ((own_job := recorded.job(told.job, told.node)) and (own_job.began or 0) > moment.time):
            jobs[told.job] = (told, *(job for job in jobs.get(told.job, ()) if job.node != told.node))
        for step in recorded.steps.values():  # On newer Slurm, the shim may find no name in a step's environment.
            if not step.user and (job := recorded.job(step.job)) and job.uid == step.uid:
                steps[step.id] = steps[step.id].but(user=job.user)
        if moment.only_uid is not None and moment.kind.ends:  # Without root, only the controller's word ends a job.
            jobs = {job: tuple(record.but(ended=None) for record in each) for job, each in jobs.items()}
        recorded = recorded.but(steps=steps, jobs=jobs)
        hidden = moment.only_uid is not None and not os.access("/proc/1/stat", os.R_OK)  # hidepid=

        def is_live(step: Step) -> bool:
            if step.ended is not None or not (hidden or proc.is_alive(*step.stepd)):
                return False
            # slurmstepd gives up on an unkillable step by removing its socket, which lets the Epilog run.
            job = recorded.job(step.job, step.node)
            had_epilog = job and job.ended and job.ended > step.born and moment.only_uid is None
            return not (had_epilog and step.socket and not os.path.lexists(step.socket))

        return snapshot.but(records=recorded, live=frozenset(step.id for step in steps.values() if is_live(step)))

    def look(self) -> Snapshot:
        """Records are read before /proc, so that whatever counts as over was over before the scan."""
        snapshot, scan = self.read_records(self.known), self.scan
        moment, steps = snapshot.moment, snapshot.records.steps
        everything = moment.kind.seeks == moments.EVERY_STEP and self.live_jobs_sought is None
        self.sought = frozenset(step.id for step in steps.values() if self._seeks(step, snapshot))
        is_stranger = self._is_stranger if moment.kind.strangers or moment.kind.after_sigkill else None
        scan.run(steps, self.sought, snapshot.live, is_stranger, everything, self._neighbours(snapshot))
        suspects = self._examine(snapshot, everything) if scan.found or self._examiner else {}
        closing = [p for p in scan.found.values() if snapshot.marked_step(p) and p.step_id not in snapshot.live]
        closing += filter(moment.judges, scan.found.values())
        settled = scan.complete and all(p.pid in suspects and not suspects[p.pid].exiting for p in closing)
        gpuless = (p for p in suspects.values() if moment.judges(p) and not (p.devices or p.exiting or p.unseen))
        earlier, self._bystanders = self._bystanders, self._bystanders | {process.key for process in gpuless}
        return snapshot.but(
            now=proc.now(), suspects=suspects, tree={**scan.tree, **suspects}, settled=settled,
            bystanders=earlier, traces=self._examiner.traces if self._examiner else {},
        )  # fmt: skip

    def _seeks(self, step: Step, snapshot: Snapshot) -> bool:
        moment, seeks = snapshot.moment, snapshot.moment.kind.seeks
        if moment.kind.ends and moment.only_uid not in (None, step.uid):
            return False
        if step.id == moment.step and seeks == moments.ITS_STEP:
            return True
        if step.id in snapshot.live:
            return seeks == moments.EVERY_STEP and (self.live_jobs_sought is None or step.job in self.live_jobs_sought)
        if seeks == moments.ITS_STEP:  # What its job's other steps left matters once the job is ending.
            return step.job == moment.job and (not moment.kind.ends or snapshot.job_end(step) is not None)
        if seeks == moments.UNSETTLED and snapshot.job_end(step) is None:
            return not (step.keep or step.swept) or not snapshot.live_steps(step.job)
        return True

    def _is_stranger(self, uid: int) -> bool:
        """Hooks leave the fds of system daemons unread: nothing in the rule could end them."""
        moment = self.known.moment
        if moment.only_uid is not None and moment.kind.ends:
            return uid == moment.only_uid
        return moment.kind.daemons or is_ordinary(uid, self.known.uid_min)

    def _neighbours(self, snapshot: Snapshot) -> list[int]:
        """Before a job gets GPUs, who may be on them: known trespassers, and the top few programs of other jobs."""
        if not _gpus_to_get(snapshot):
            return []
        others = (
            step for step in map(snapshot.records.steps.__getitem__, snapshot.live) if step.job != snapshot.moment.job
        )
        pids = [pid for step in others for pid in proc.children(step.stepd[0]) if proc.mark_of(pid)]
        for pid in pids:
            pids += proc.children(pid) if len(pids) < MOST_NEIGHBOURS else ()
        known = [int(name.partition(".")[0]) for name in records.names("claims") if name.endswith(TRESPASS)]
        return known + pids[:MOST_NEIGHBOURS]

    def _examine(self, snapshot: Snapshot, everything: bool) -> dict[int, Process]:
        from gpuleash.node.examine import Examiner

        self._examiner = self._examiner or Examiner(snapshot.settings.devices)
        steps = snapshot.records.steps
        skipped = frozenset() if everything or snapshot.moment.orphans_of else {steps[s].job for s in snapshot.live}
        # A daemon may hand a later job's environment to what it starts for that job.
        reads_all = everything or len({step.job for step in steps.values()} | set(snapshot.records.jobs)) > 1
        return self._examiner.examine(
            self.scan.found.values(), lambda p: reads_all or not snapshot.marked_step(p), frozenset(skipped)
        )

    def is_clean(self, snapshot: Snapshot) -> bool:
        """Whether that look found nothing to end, count or tell."""
        if not snapshot.settled or self.scan.denied or snapshot.records.problems:
            return False
        kind = snapshot.moment.kind
        if kind.strangers and records.names("leaks"):
            return False
        for process in snapshot.suspects.values():
            step = snapshot.marked_step(process)
            if step and step.id in snapshot.live and kind.precedes_work:  # A neighbour. Slurm's index is a fair guess.
                if _gpus_to_get(snapshot).intersection(gpu_numbers(process.devices)):
                    return False
            elif process.devices or process.unseen or kind.after_sigkill:
                return False
            if step and kind.forewarns and not (kind.ends and snapshot.output_of(step.job)):
                return False
            if step and snapshot.job_end(step) is not None and snapshot.settings_of(step.job, step).scope == "all":
                return False
        return True


def _gpus_to_get(snapshot: Snapshot) -> frozenset[int]:
    """Slurm's indexes of the GPUs of the job or step that waits to start."""
    moment, step = snapshot.moment, snapshot.records.steps.get(snapshot.moment.step or 0)
    return slurm_indexes((step.gpus if step else moment.gpus) or "") if moment.kind.precedes_work else frozenset()
