"""The controller's word on what the node cannot settle. Without an answer, everything stays alive."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from gpuleash.model import Site, Snapshot
from gpuleash.node import proc

if TYPE_CHECKING:
    from gpuleash.node.slurm import Controller


class Squeue:
    def __init__(self, site: Site, notice: Callable[[str], None]) -> None:
        self._site, self._notice = site, notice
        self.failed = False

    @functools.cached_property
    def controller(self) -> Controller:
        from gpuleash.node.slurm import Controller  # It brings in subprocess, which most sweeps can do without.

        return Controller(self._site.conf)

    def ask(self, jobs: set[int], uids: set[int], known: Snapshot) -> Snapshot:
        """`known`, with the state of these jobs, and of the jobs that these users have on the node."""
        from gpuleash.node.slurm import ControllerError

        try:
            known = known.but(answers={**known.answers, **self.controller.jobs(jobs)})
            known = self._with_jobs_of(uids, known) if uids else known
        except ControllerError as error:
            self._fail(error)
        if self.controller.pyslurm_failure:
            self._notice(f"squeue stands in for pyslurm: {self.controller.pyslurm_failure}")
        return known

    def _with_jobs_of(self, uids: set[int], known: Snapshot) -> Snapshot:
        asked, by_user = proc.now(), self.controller.jobs_on(known.hook.node)
        answers = {job: answer for uid in uids for job, answer in by_user.get(uid, {}).items()}
        jobs_of = {uid: frozenset(by_user.get(uid, ())) for uid in uids}
        return known.but(answers={**known.answers, **answers}, jobs_of=jobs_of, jobs_asked_at=asked)

    def with_job_gpus(self, known: Snapshot, scanned: Snapshot) -> Snapshot:
        """With two types of GPU, only the controller and the batch script know all that a job was given."""
        if not self._site.several_types or self.failed:
            return known
        from gpuleash.node.slurm import ControllerError

        jobs = {record.job for record in scanned.records.every_job() if record.awaits_epilog}
        jobs -= {step.job for step in scanned.records.steps.values() if step.is_whole_job}
        try:
            for job in jobs - known.job_gpus.keys():
                known = known.but(job_gpus={**known.job_gpus, job: self.controller.gpus(job, known.hook.node)})
        except ControllerError as error:
            self._fail(error)
        return known

    def _fail(self, error: Exception) -> None:
        self.failed = True
        self._notice(f"no answer from the controller, so what it was asked about is spared: {error}")
