"""The sweep that every hook and command runs: observe, decide, end, verify, report."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuleash import moments
from gpuleash.end import verify
from gpuleash.end.loop import MOMENT_SECONDS, Ending, Sight, Target
from gpuleash.end.progress import PATIENT_SECONDS
from gpuleash.end.targets import Targets
from gpuleash.node import accounts, proc
from gpuleash.node.claims import TERM
from gpuleash.node.proc import Process
from gpuleash.observe.judge import Judge
from gpuleash.observe.observer import Observer
from gpuleash.output.describe import Entry
from gpuleash.output.events import Report
from gpuleash.output.log import Event, Journal
from gpuleash.output.words import tell
from gpuleash.rule.decide import CANNOT_SEE, END, REPORT, Verdict
from gpuleash.text import processes

SPARE_SECONDS = 60.0  # A sweep's deadline is GraceSeconds + KillWaitSeconds + this.
# slurmd kills its HealthCheckProgram after 60 s. Claims let the next run go on where this one stopped.
HEALTH_SECONDS, HEALTH_END_SECONDS, HEALTH_NVML_SECONDS = 55.0, 35.0, 4.0
TELL_AHEAD_SECONDS = 0.25  # Of the end of the shim's wait.


class Result(NamedTuple):
    entries: list[Entry]  # The verdicts, for a sweep that a person runs.
    events: list[Event]
    left: int  # Processes that are condemned and still there.
    blocks_job: bool = False


class Sweep:
    """It starts from the observer's first look. `allow` moves the watchdog's deadline."""

    def __init__(self, observer: Observer, allow: Callable[[float], None]) -> None:
        self._observer, self._settings, self._claims = observer, observer.settings, observer.claims
        self._snapshot = snapshot = observer.snapshot
        self._moment = moment = snapshot.moment
        self._is_health = moment.name == moments.HEALTH
        waits = self._settings.grace_seconds + self._settings.kill_wait_seconds
        allow(HEALTH_SECONDS if self._is_health else waits + SPARE_SECONDS)
        self._end_seconds = HEALTH_END_SECONDS if self._is_health else waits + PATIENT_SECONDS + 3 * MOMENT_SECONDS
        self._acts = self._settings.mode == "enforce" and not moment.dry_run
        self._journal = Journal(
            self._settings, moment.node, moment.name, moment.only_uid is None and not moment.dry_run
        )
        self._report = Report(snapshot, self._claims, self._journal, self._acts, moment.name in moments.COMMANDS)
        self._verifier = verify.Verifier(self._claims, self._journal.notice)
        self._targets = Targets(snapshot, self._claims, self._settings.grace_seconds)
        self.judge = Judge(observer, self._journal.notice)
        self._verdicts: list[Verdict] = []
        self._looks = 0
        self._told = moment.name not in moments.OF_ONE_STEP

    def run(self) -> Result:
        try:
            self._take(self.judge.first_verdicts())
            survivors = self._end() if self._acts else []
            left = {v.process.key: v.process for v in self._verdicts if v.action == END}
            self._claims.refresh()
            self._tell([v for key, v in self._report.condemned.items() if self._acts and self._claims.get(key, TERM)])
            self._report.write_verdicts()
            self._report.leaks(left, self._verify(list(left.values())))
            self._report.survivors(survivors)
            blocks_job = self._drain_or_resume(survivors, list(left.values()))
            self._take_stock(survivors)
        finally:
            self._verifier.close()
            self._journal.close()
        self._observer.tidy(swept=not left)
        for entry in self._report.entries:
            key = entry["pid"], entry["start"]
            entry["outcome"] = self._report.outcome(key, left) if entry["action"] == END else None
        return Result(self._report.entries, self._journal.events, len(left), blocks_job)

    def _take(self, verdicts: list[Verdict]) -> None:
        self._verdicts = verdicts
        self._report.note(verdicts)
        if any(verdict.action == END and verdict.process.devices for verdict in verdicts):
            self._verifier.open()

    def _end(self) -> list[Verdict]:
        """Returns what has outlived SIGKILL."""
        ending = Ending(self._settings.kill_wait_seconds, self._claims, self._before_signal, self._report.signalled)
        left = ending.run(self._find, self._end_seconds)
        if ending.refused:
            self._journal.notice(f"the kernel does not let gpuleash signal {processes(len(ending.refused))}")
        outlived = {target.key for target in left if ending.outlived_kill(target, proc.now())}
        return [verdict for verdict in self._verdicts if verdict.process.key in outlived]

    def _find(self) -> Sight:
        if self._looks:  # By now the clock for idleness is running, and describing the suspects costs nothing.
            self._report.write_verdicts()
            self._take(self.judge.look_again())
        self._looks += 1
        sight = self._targets.sight(self._verdicts)
        moment, now = self._moment, proc.now()
        if (
            sight.targets
            and moment.name == moments.AFTER_STEP
            and now > moment.time + moment.limit - TELL_AHEAD_SECONDS
        ):
            seconds_left = max(target.grace_ends for target in sight.targets) - now
            self._tell([verdict for verdict in self._verdicts if verdict.action == END], seconds_left)
        return sight

    def _holders(self) -> list[Process]:
        return [verdict.process for verdict in self._report.condemned.values() if verdict.process.devices]

    def _before_signal(self, targets: Sequence[Target]) -> None:
        from gpuleash.node import mps

        self._report.write_verdicts()
        self._verifier.note_before(self._holders())
        holders = {t.pid: self._report.condemned[t.key].process.uid for t in targets if t.devices}
        for message in mps.terminate_clients(holders):
            self._journal.record("mps", message)
        if self._moment.name != moments.AFTER_STEP:  # The step may end, and its stderr close, as soon as they do.
            self._tell([verdict for verdict in self._verdicts if verdict.action == END])

    def _tell(self, verdicts: Sequence[Verdict], seconds_left: float | None = None) -> None:
        if verdicts and not self._told:
            self._told = True
            tell(verdicts, self._claims, self._moment.task, seconds_left)

    def _verify(self, left: list[Process]) -> list[verify.Release]:
        if not self._acts:
            self._verifier.note_before(self._holders())
            return self._verifier.before()
        return self._verifier.after(left, HEALTH_NVML_SECONDS if self._is_health else verify.RELEASE_SECONDS)

    def _drain_or_resume(self, survivors: list[Verdict], left: list[Process]) -> bool:
        """Returns whether the Prolog's job must not start."""
        proven = [verdict for verdict in survivors if verdict.row in (2, 3) and verdict.process.devices]
        if not self._acts or self._moment.name not in moments.MAY_DRAIN or not (proven or self._is_health):
            return False
        from gpuleash.end import drain

        moment, controller = self._moment, self.judge.controller
        for node in {_node_of(verdict, moment.node) for verdict in proven}:
            drain.drain([v for v in proven if _node_of(v, moment.node) == node], node, controller, self._journal)
        if self._is_health and self._snapshot.settled and not any(process.devices for process in left):
            drain.resume(self._snapshot, controller, self._journal)
        return moment.name == moments.PROLOG and drain.blocks_job(
            proven, moment.gpus, moment.node, self.judge.slurm_conf
        )

    def _take_stock(self, survivors: list[Verdict]) -> None:
        """Say what could not be seen. `health` looks at the whole node, so it also sets the gauges."""
        snapshot, scan, journal = self._snapshot, self._observer.scan, self._journal
        for problem in snapshot.records.problems:
            journal.notice(problem)
        if scan.denied and self._moment.only_uid is None:
            journal.notice(f"cannot see {processes(scan.denied)}: /proc denies access")
        if not scan.complete:
            journal.notice("processes were born faster than they could be read, so one may have been missed")
        if not self._is_health:
            return
        unowned = [v for v in self._verdicts if v.action == REPORT]
        journal.gauges.update(
            survivors=sum(bool(verdict.process.devices) for verdict in survivors),
            unowned_holders=sum(accounts.is_ordinary(v.process.uid, snapshot.uid_min) for v in unowned),
            unreadable_processes=scan.denied + sum(verdict.action == CANNOT_SEE for verdict in self._verdicts),
            last_health_timestamp_seconds=time.time(),
        )
        for gpu in [] if self._report.condemned else self._verifier.read(HEALTH_NVML_SECONDS):
            held = snapshot.live or any(verify.may_pin(p.devices, gpu.minor) for p in snapshot.suspects.values())
            if gpu.problem:
                journal.notice(
                    f"NVML cannot read {'one GPU' if gpu.minor is None else f'GPU {gpu.minor}'}: {gpu.problem}"
                )
            elif not held and (mib := verify.unexplained_mib(gpu) or 0) > verify.TOLERANCE_MIB:
                journal.notice(
                    f"GPU {gpu.minor} has {mib} MiB in use, and no process on this node was found to hold it"
                )


def _node_of(verdict: Verdict, default: str) -> str:
    """Several slurmds can share one machine."""
    return verdict.step.node if verdict.step and verdict.step.node else default
