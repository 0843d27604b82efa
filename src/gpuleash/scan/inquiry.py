"""The controller's word on what the node cannot settle. Without an answer, everything stays alive."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from gpuleash.model import END, ENVIRONMENT, MARK, Site, Snapshot, Verdict, is_ordinary
from gpuleash.node import proc

if TYPE_CHECKING:
    from gpuleash.node.slurm import Controller


class Inquiry:
    def __init__(self, site: Site, notice: Callable[[str], None]) -> None:
        self._site, self._notice = site, notice
        self.failed = False

    @functools.cached_property
    def controller(self) -> Controller:
        from gpuleash.node.slurm import Controller  # It brings in subprocess, which most sweeps can do without.

        return Controller(self._site.conf)

    def questions(self, verdicts: Sequence[Verdict], snapshot: Snapshot) -> tuple[set[int], set[int]]:
        """The jobs to ask about, and the users whose jobs on this node to ask for."""
        moment, records = snapshot.moment, snapshot.records
        if moment.kind.after_sigkill:
            return {step.job for step in records.steps.values() if step.id == moment.step and step.gpus is None}, set()
        holders = [v for v in verdicts if v.process.devices and v.action != END and v.evidence in (MARK, ENVIRONMENT)]
        jobs = {v.job for v in holders if v.job} | {job for verdict in verdicts for job in verdict.jobs}
        if moment.kind.audits_records:  # After a lost Epilog, nothing else would ever ask.
            jobs |= {*snapshot.running, *(job for job, _ in records.rubbish)}
            jobs |= {r.job for each in records.jobs.values() for r in each if r.keep or (r.began or 0) > (r.ended or 0)}
        if moment.only_job is not None:
            jobs &= {moment.only_job}

        def stepless_for(job: int) -> float:
            ends = (step.ended or step.born for step in records.steps.values() if step.job == job)
            return -1 if snapshot.live_steps(job) else snapshot.now - max(ends, default=0)

        jobs = {job for job in jobs - snapshot.answers.keys() if stepless_for(job) >= moment.kind.asks_after}
        # An orphan whose job turns out to have ended before it began is unowned too.
        unowned = [v for v in verdicts if v.reason in ("unowned", "job-not-over") and not v.step]
        wanted = any(each.unowned != "report" for each in (snapshot.settings, *snapshot.settings.partitions.values()))
        uids = {verdict.process.uid for verdict in unowned if wanted}
        if moment.only_job is not None or (moment.only_uid is not None and moment.kind.ends):
            uids = set()
        return jobs, {uid for uid in uids if is_ordinary(uid, snapshot.uid_min)}

    def ask(self, jobs: set[int], uids: set[int], known: Snapshot) -> Snapshot:
        """`known`, with the answers."""
        from gpuleash.node.slurm import ControllerError

        asked, moment = proc.now(), known.moment
        try:
            own = {moment.job} if uids and moment.kind.closes_job and moment.job else set()
            answers = self.controller.jobs(jobs | own)
            known = known.but(answers={**known.answers, **answers})
            by_user = self.controller.jobs_on(moment.node) if uids else {}
            known = known.but(jobs_of={uid: (asked, by_user.get(uid, {})) for uid in uids})
        except ControllerError as error:
            self.failed = True
            self._notice(f"no answer from the controller, so what it was asked about is spared: {error}")
        if self.controller.pyslurm_failure:
            self._notice(f"squeue stands in for pyslurm: {self.controller.pyslurm_failure}")
        return known
