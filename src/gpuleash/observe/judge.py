"""Gives `decide` what the scan cannot: who is exempt, and the controller's word on what the node cannot settle."""

from __future__ import annotations

import contextlib
import functools
import os
import pwd
from collections.abc import Callable
from typing import TYPE_CHECKING

from gpuleash import moments
from gpuleash.node import accounts, deadline, proc
from gpuleash.node.claims import HELPER
from gpuleash.observe.observer import Observer
from gpuleash.output.describe import user_names
from gpuleash.rule.decide import END, Verdict, decide

if TYPE_CHECKING:
    from gpuleash.node.slurm import Controller

LOOKUP_SECONDS = 3.0


class Judge:
    """`notice` is told of whatever could not be found out."""

    def __init__(self, observer: Observer, notice: Callable[[str], None]) -> None:
        self._observer, self._settings, self._snapshot = observer, observer.settings, observer.snapshot
        self._notice = notice
        self._unknown_names: list[str] = []
        self._find_own()
        self._find_exempt()

    @functools.cached_property
    def slurm_conf(self) -> str | None:
        from gpuleash.node import slurmconf

        return slurmconf.locate(self._snapshot.records.slurm_conf)

    @functools.cached_property
    def controller(self) -> Controller:
        from gpuleash.node.slurm import Controller  # It brings in subprocess, which most sweeps can do without.

        return Controller(self.slurm_conf)

    def first_verdicts(self) -> list[Verdict]:
        """On the observer's last look. The controller is asked here, once, or not at all."""
        verdicts = self._decide()
        jobs, uids = self._unsettled_jobs(verdicts), self._unowned_users(verdicts)
        if jobs or uids:
            self.ask(jobs, uids)
            verdicts = self._decide()
        return list(filter(self._concerns, verdicts))

    def look_again(self) -> list[Verdict]:
        self._observer.look()
        return list(filter(self._concerns, self._decide()))

    def _decide(self) -> list[Verdict]:
        snapshot = self._snapshot
        if self._unknown_names:  # The directory service may be down, and then anyone with no name could be meant.
            names = user_names(process.uid for process in snapshot.suspects.values())
            snapshot.maybe_exempt_uids = {uid for uid, name in names.items() if name is None}
            snapshot.exempt_uids.update(uid for uid, name in names.items() if name in self._unknown_names)
        return decide(snapshot, self._settings)

    def _find_own(self) -> None:
        snapshot = self._snapshot
        snapshot.sweeper, pid = os.getpid(), os.getppid()
        snapshot.own.update(self._observer.claims.living(HELPER))
        with contextlib.suppress(OSError):
            while pid > 1 and pid not in snapshot.own and (process := proc.process(pid)):
                snapshot.own.add(pid)
                pid = process.ppid

    def _find_exempt(self) -> None:
        snapshot, uids = self._snapshot, {}

        def find_user(name: str) -> None:
            with contextlib.suppress(KeyError, ValueError):
                uids[name] = int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid

        deadline.each(find_user, self._settings.exempt_users, LOOKUP_SECONDS)
        snapshot.exempt_uids.update(list(uids.values()))
        self._unknown_names = [name for name in self._settings.exempt_users if name not in uids]
        for name in self._unknown_names:
            self._notice(f"ExemptUsers names '{name}', and this node knows no such user")
        # The kernel names a program by its real path.
        programs = snapshot.exempt_programs = set(self._settings.exempt_programs)
        deadline.each(lambda path: programs.add(os.path.realpath(path)), self._settings.exempt_programs, LOOKUP_SECONDS)

    def _unsettled_jobs(self, verdicts: list[Verdict]) -> set[int]:
        snapshot, moment, recorded = self._snapshot, self._snapshot.moment, self._snapshot.records
        if moment.name not in moments.MAY_ASK_ABOUT_JOBS:
            return set()
        holders = [verdict for verdict in verdicts if verdict.process.devices]
        jobs = {v.job for v in holders if v.job and v.row in (3, 4) and v.reason != "job-over"}
        if moment.name in (moments.HEALTH, moments.REAP):  # After a lost Epilog, nothing else would ever ask.
            steps = map(recorded.steps.__getitem__, self._observer.sought)
            jobs.update(step.job for step in steps if snapshot.job_end(step) is None)
            jobs.update(job.job for job in recorded.jobs if job.keep)
            jobs.update(job for job, _ in recorded.rubbish)
        if moment.name == moments.REAP and moment.job is not None:
            jobs &= {moment.job}
        return {job for job in jobs if job not in snapshot.answers and not snapshot.live_steps(job)}

    def _unowned_users(self, verdicts: list[Verdict]) -> set[int]:
        snapshot, moment = self._snapshot, self._snapshot.moment
        one_job = moment.name == moments.REAP and moment.job is not None
        if self._settings.unowned != "reap" or moment.only_uid is not None or one_job:
            return set()
        busy = {snapshot.records.steps[step].uid for step in snapshot.live}
        # An orphan whose job turns out to have ended before it began is unowned too.
        users = {v.process.uid for v in verdicts if v.reason in ("unowned", "job-not-over") and not v.step}
        return {uid for uid in users - busy if accounts.is_ordinary(uid, snapshot.uid_min)}

    def ask(self, jobs: set[int], uids: set[int]) -> None:
        """Put the controller's answers into the snapshot. Without an answer, everything stays alive."""
        from gpuleash.node.slurm import ControllerError

        snapshot, node, asked = self._snapshot, self._snapshot.moment.node, proc.now()
        try:
            snapshot.answers.update(self.controller.jobs(jobs))
            if uids:
                # A job is COMPLETING during its own Epilog.
                ended = {job.job for job in snapshot.records.jobs if job.node == node and job.ended}
                rows = self.controller.jobs_on(node)
                busy = {row.uid for row in rows if not (row.state == "COMPLETING" and row.job in ended)}
                snapshot.jobless.update(dict.fromkeys(uids - busy, asked))
        except ControllerError as error:
            self._notice(f"no answer from the controller, so what it was asked about is spared: {error}")
        if self.controller.pyslurm_failure:
            self._notice(f"squeue stands in for pyslurm: {self.controller.pyslurm_failure}")

    def _concerns(self, verdict: Verdict) -> bool:
        """Each moment attends to its own leftovers, so that no job waits out another's grace."""
        moment = self._snapshot.moment
        if moment.name in moments.OF_ONE_STEP:
            return verdict.step is not None and verdict.step.id == moment.step
        if moment.name == moments.EPILOG:
            return verdict.job == moment.job or verdict.row == 5 or verdict.shared
        if moment.name == moments.PROLOG:
            return verdict.action != END or verdict.reason != "step-over"
        if moment.name == moments.BEFORE_STEP:
            return verdict.job == moment.job or verdict.reason == "job-over"
        return moment.job in (None, verdict.job)
