"""Observe: gather the snapshot. On a clean node this is all that a hook runs, so its imports stay light."""

from __future__ import annotations

import os

from gpuleash import moments
from gpuleash.model import Snapshot
from gpuleash.moments import Moment
from gpuleash.node import accounts, deadline, proc, state
from gpuleash.node.claims import TERM, Claims
from gpuleash.node.examine import examine
from gpuleash.node.gpus import Devices
from gpuleash.node.proc import Process
from gpuleash.node.state import Records, Step
from gpuleash.observe.scan import Scan
from gpuleash.settings import Settings

READ_SECONDS = 3.0  # For all the reads of one process.
REEXAMINE_SECONDS = 1.0
EXAMINED = (
    *("name", "mark", "start", "terminal", "may_save", "program", "devices"),
    *("job", "job_uid", "cluster", "multiplexer", "unseen"),
)


def is_multiplexer(process: Process) -> bool:
    """tmux or screen. Whoever fakes this only keeps their own processes."""
    return process.program_name.lower().replace(":", "-").partition("-")[0] in ("tmux", "screen")


class Observer:
    """Records are read before /proc, and only once, so that whatever counts as over was over before the scan."""

    def __init__(self, moment: Moment, settings: Settings, recorded: Records) -> None:
        self.settings = settings
        self.snapshot = snapshot = Snapshot(moment, recorded, accounts.uid_min())
        self.claims = Claims(shared=moment.only_uid is None and not moment.dry_run)
        self._find_live_steps()
        self.sought = {step.id for step in recorded.steps.values() if self._seeks(step)}
        by_mark_alone = (moments.BEFORE_STEP, moments.AFTER_STEP, moments.AFTER_TASK, moments.AFTER_BATCH)
        is_stranger = None if moment.name in by_mark_alone else self._is_stranger
        self.scan = Scan(recorded.steps, self.sought, is_stranger, everything=moment.name == moments.STATUS)
        self._live_jobs = frozenset(recorded.steps[step].job for step in snapshot.live)
        self._examined: dict[int, tuple[float, Process]] = {}
        self._wedged: set[int] = set()
        self._devices: Devices | None = None

    def _find_live_steps(self) -> None:
        snapshot, moment = self.snapshot, self.snapshot.moment
        hidden = moment.only_uid is not None and not os.access("/proc/1/stat", os.R_OK)  # hidepid=
        for step in snapshot.records.steps.values():
            if moment.name == moments.AFTER_STEP and step.id == moment.step:  # Even if /run is full by now.
                step.ended, step.gentle = step.ended or moment.time, moment.gentle
            if not hidden and not proc.is_alive(step.stepd, step.stepd_start):
                continue
            snapshot.stepds[step.stepd] = step
            # slurmstepd gives up on an unkillable step by removing its socket, which lets the Epilog run.
            given_up = snapshot.records.job(step.job, step.node) and step.socket and not os.path.lexists(step.socket)
            if step.ended is None and (moment.only_uid is not None or not given_up):
                snapshot.live.add(step.id)

    def _seeks(self, step: Step) -> bool:
        snapshot, moment = self.snapshot, self.snapshot.moment
        if moment.name == moments.STATUS:
            return True
        if moment.only_uid not in (None, step.uid):
            return False
        if moment.name in moments.OF_ONE_STEP:
            return step.id == moment.step
        if step.id in snapshot.live:
            return False
        if moment.name in (moments.HEALTH, moments.REAP):
            return moment.job in (None, step.job)
        if snapshot.job_end(step) is not None:
            return True
        if moment.name == moments.BEFORE_STEP:
            return step.job == moment.job and not step.keep and not step.swept
        return moment.name == moments.PROLOG and not snapshot.live_steps(step.job)

    def _is_stranger(self, uid: int) -> bool:
        """Hooks leave the fds of system daemons unread: nothing in the kill rule could end them."""
        moment = self.snapshot.moment
        if moment.only_uid is not None:
            return uid == moment.only_uid or moment.name == moments.STATUS
        return moment.name in (moments.HEALTH, moments.STATUS) or accounts.is_ordinary(uid, self.snapshot.uid_min)

    def look(self) -> Snapshot:
        """Bring the snapshot up to date."""
        snapshot, scan = self.snapshot, self.scan
        scan.run()
        self._examine(list(scan.found.values()))
        snapshot.tree = scan.tree
        snapshot.suspects = {pid: p for pid, p in scan.found.items() if p.start is not None or p.unseen}
        marked = [process for process in scan.found.values() if snapshot.marked_step(process)]
        snapshot.settled = scan.complete and all(p.pid in snapshot.suspects and not p.exiting for p in marked)
        if snapshot.suspects:
            self.claims.refresh()
        for process in snapshot.suspects.values():
            if claim := self.claims.get(process.key, TERM):
                snapshot.signalled[process.key] = claim.job
                if process.exiting or process.unseen:  # An empty fd table is not yet a released GPU.
                    process.devices = process.devices or claim.devices
        return snapshot

    def _examine(self, found: list[Process]) -> None:
        now, due = proc.now(), []
        for process in found:
            when, before = self._examined.get(process.pid, (0.0, None))
            recent = now < when + REEXAMINE_SECONDS or process.pid in self._wedged
            if before and recent and before.start and not before.exiting and process.pid not in self.scan.fresh:
                vars(process).update({field: getattr(before, field) for field in EXAMINED})
            elif process.pid in self._wedged and process.pid not in self.scan.fresh:
                process.unseen = "reading it hangs"
            else:
                due.append(process)
        if not due:
            return
        devices = self._devices = self._devices or Devices()
        has_panes = any(map(is_multiplexer, found))
        skipped = frozenset() if self.snapshot.moment.name == moments.STATUS else self._live_jobs

        def look_closely(process: Process) -> None:
            if self.snapshot.marked_step(process):
                examine(process, devices, environ=has_panes)
            else:
                examine(process, devices, environ=True, live_jobs=skipped)

        for process in deadline.each(look_closely, due, READ_SECONDS):
            process.unseen = "reading it hangs"
            self._wedged.add(process.pid)
        now = proc.now()
        self._examined = {p.pid: self._examined[p.pid] for p in found if p.pid in self._examined}
        self._examined.update((process.pid, (now, process)) for process in due)

    def is_clean(self) -> bool:
        """Whether the last look found nothing that the kill rule could end or report."""
        snapshot = self.snapshot
        if not snapshot.settled or self.scan.denied or snapshot.records.problems:
            return False
        for process in snapshot.suspects.values():
            step = snapshot.marked_step(process)
            if process.devices or process.unseen or process.key in snapshot.signalled:
                return False
            left_by_job = step and self.settings.scope == "all" and snapshot.job_end(step) is not None
            if left_by_job or snapshot.moment.name == moments.STEP_KILLED:
                return False
        return True

    def tidy(self, swept: bool) -> None:
        """Remove the records whose owner is over, and that the last look, if complete, found no carrier for.

        `swept` says that nothing is left to end.
        """
        snapshot, recorded = self.snapshot, self.snapshot.records
        if snapshot.moment.dry_run or snapshot.moment.only_uid is not None:
            return
        self.claims.tidy()
        for path in recorded.stale:
            state.remove(path)
        if not snapshot.settled or self.scan.denied:
            return
        carried = {state.step_id(process.mark) for process in snapshot.suspects.values()}
        in_use = {process.job for process in snapshot.suspects.values()}
        in_use.update(job for step, job in recorded.damaged.items() if step in carried)
        for step in recorded.steps.values():
            over = snapshot.job_end(step) is not None if step.interactive else step.id not in snapshot.live
            if over and step.id in self.sought and step.id not in carried:
                state.remove(step.path)
                continue
            in_use.add(step.job)
            if swept and snapshot.moment.name == moments.AFTER_STEP and step.id == snapshot.moment.step:
                try:  # noqa: SIM105  (contextlib is too slow to import for a clean hook)
                    state.write_swept(step)
                except (OSError, state.BadRecord):
                    pass
        if snapshot.moment.name not in moments.MAY_DRAIN:  # The others do not look at every stranger.
            return
        done = {job for job, answer in snapshot.answers.items() if answer.over}
        for job in recorded.jobs:
            ours = snapshot.moment.name == moments.EPILOG and job.job == snapshot.moment.job
            # With `keep`, a record that has an end may be serving the job's next run.
            if job.job not in in_use and (ours or job.job in done or (job.ended and not job.keep)):
                state.remove(job.path)
                done.add(job.job)
        for job_id, path in recorded.rubbish:
            if job_id in done - in_use:
                state.remove(path)
