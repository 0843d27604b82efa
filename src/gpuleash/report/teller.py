"""The lines in a job's output. Whoever loses a process reads it there, once.

While a step runs, the shim passes a hook's stdout on to its stderr. Once a batch job has ended, its output file is
appended to. Where there is neither, the step's end is the last chance, so that is when the user is warned.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

from gpuleash.hooks.table import Moment
from gpuleash.kill import custody
from gpuleash.model import END, KILL, MARK, SPARE, Snapshot, Verdict, gpu_numbers, is_ordinary
from gpuleash.node import job_output, records
from gpuleash.node.claims import Claims
from gpuleash.node.gpus import label
from gpuleash.report.describe import user_name
from gpuleash.report.events import NOTICED_SECONDS
from gpuleash.report.words import owner_name
from gpuleash.rule.finished import Order
from gpuleash.scan.observer import TRESPASS
from gpuleash.text import printable, processes

TOLD, WARNED = "told", "warned"
FILTER_SECONDS = 3.0  # What holds no GPU and ends by itself this soon, as a log filter does, draws no line.
DAEMON_SECONDS = 0.5  # The same for one that has left its task's session, and so means to stay.
HOW_TO_KEEP = "To keep them until the job ends, use --gpuleash=job."
HOW_TO_FINISH = "For longer, make the script wait for them."
WHAT_AND_ADVICE = {
    "step-over": ("that {step} left behind", HOW_TO_KEEP),
    "task-crashed": ("that task {task} on {node} of {step} left behind when it failed", HOW_TO_KEEP),
    "dead-rank": ("that a dead rank of {step} left behind", "To turn that off, use --gpuleash=job."),
    "hidden-task": (
        "of {step} that Slurm's signals could not reach",
        "Slurm cannot see a process with a space in its name: rename the script.",
    ),
    "job-over": ("that job {job} left behind", HOW_TO_FINISH),
}


class Teller:
    def __init__(self, claims: Claims, moment: Moment) -> None:
        self._claims, self._moment = claims, moment
        self._has_stderr = moment.kind.tells
        self._has_said_waiting = False
        self._can_append: bool | None = None

    def of_ending(self, due: Sequence[Verdict], verdicts: Sequence[Verdict], snapshot: Snapshot) -> None:
        """The holders of one owner go in one line, even if their signals come in turns."""
        keys, owners = {v.process.key for v in due}, {v.owner for v in due if v.stake}
        about = (v for v in verdicts if v.process.key in keys or (v.action == END and v.stake and v.owner in owners))
        self._say_each(list(about), TOLD, "ended {what}.", snapshot)

    def warn(self, verdicts: Sequence[Verdict], snapshot: Snapshot) -> bool:
        """Under Mode=warn. Returns whether some are still being given a moment to finish."""
        doomed = [v for v in verdicts if v.action == END and v.settings.mode == "warn" and self._moment.writes]
        doomed = [verdict for verdict in doomed if not self._claims.get(verdict.process.key, WARNED)]
        ripe = [verdict for verdict in doomed if not self._may_yet_finish(verdict, snapshot)]
        self._say_each(ripe, WARNED, "Mode=enforce would end {what}. Under Mode=warn they run on.", snapshot)
        return len(ripe) < len(doomed)

    def is_waiting(self, verdicts: Sequence[Verdict], snapshot: Snapshot) -> bool:
        return any(self._may_yet_finish(verdict, snapshot) for verdict in self._to_forewarn(verdicts, snapshot))

    def of_waiting(self, leftovers: Sequence[Verdict], snapshot: Snapshot) -> None:
        late = snapshot.now > self._moment.time + NOTICED_SECONDS
        if leftovers and late and self._moment.kind.precedes_work and self._has_stderr and not self._has_said_waiting:
            first, self._has_said_waiting = leftovers[0], True
            whose = owner_name(first.job, first.step.name if first.step else None)
            _print(f"waiting for {_counted(leftovers, f'that {whose} left behind')} to go.")

    def leave_note(
        self, unfinished: bool, waited_for: Sequence[Verdict], verdicts: Sequence[Verdict], snapshot: Snapshot
    ) -> None:
        """A Prolog has no way to the job's output, so it has the job's first step go on from here."""
        seconds = snapshot.now - self._moment.time
        waited = f"waited {seconds:.0f} s for {_counted(waited_for, 'that earlier jobs left behind')} to go."
        lines = waited if waited_for and seconds > NOTICED_SECONDS else ""
        if unfinished or lines or self._occupants(verdicts, snapshot):
            with contextlib.suppress(OSError):
                records.write_fields(records.busy_path(self._moment.job), say=lines)

    def at_release(self, orders: Sequence[Order], verdicts: Sequence[Verdict], snapshot: Snapshot) -> None:
        moment = self._moment
        self.warn(verdicts, snapshot)
        if moment.kind.precedes_work and self._has_stderr:
            self._greet(verdicts, snapshot)
        if moment.kind.closes_step:
            left = max(1, round(max((order.grace_ends for order in orders), default=0) - snapshot.now))
            pattern = f"{{what}} will be ended, after up to {left} s more to finish."
            self._say_each([order.verdict for order in orders], TOLD, pattern, snapshot)
            self._forewarn(self._to_forewarn(verdicts, snapshot), snapshot)
            self._has_stderr = False

    def _greet(self, verdicts: Sequence[Verdict], snapshot: Snapshot) -> None:
        note = records.busy_path(self._moment.job)
        try:
            waited = records.read_fields(note)["say"]
        except (OSError, records.BadRecord, KeyError):
            return
        if self._own_gpus(snapshot) != frozenset():  # A step with no GPU leaves the note for one that has.
            records.remove(note)
            for line in filter(None, [waited, *self._occupants(verdicts, snapshot)]):
                _print(line)

    def _own_gpus(self, snapshot: Snapshot) -> frozenset[int] | None:
        step = snapshot.records.steps.get(self._moment.step or 0)
        return snapshot.site.gpus(step.gpus if step else self._moment.gpus)

    def _occupants(self, verdicts: Sequence[Verdict], snapshot: Snapshot) -> list[str]:
        """A line for each of the job's GPUs that someone else holds, and is not about to give up."""
        if snapshot.settings_of(self._moment.job, snapshot.records.steps.get(self._moment.step or 0)).mode == "audit":
            return []
        lines = {}
        for verdict in (v for v in verdicts if v.job != self._moment.job and v.reason != "mps-server"):
            process, running = verdict.process, snapshot.running.get(verdict.job or 0)
            leaving = custody.acts_on(verdict, self._moment) and not snapshot.claim(process, KILL)
            if leaving or not (verdict.job or is_ordinary(process.uid, snapshot.uid_min)):
                continue
            held = set(gpu_numbers(process.devices | verdict.stake))
            given = (running and snapshot.site.gpus(running.gpus)) or frozenset()
            # CUDA may open every GPU to use one. `health` asks NVML about that, and leaves a claim.
            if given and held.issuperset(snapshot.site.minors or ()) and not snapshot.claim(process, TRESPASS):
                continue
            whose = f"user {user_name(process.uid, snapshot) or process.uid}, {owner_name(verdict.job, None)}"
            for gpu in (held - given) & (self._own_gpus(snapshot) or frozenset()):
                lines[gpu] = f"GPU {gpu} is already held by pid {process.pid} ({whose}). Tell the node's admin."
        return [lines[gpu] for gpu in sorted(lines)]

    def _to_forewarn(self, verdicts: Sequence[Verdict], snapshot: Snapshot) -> list[Verdict]:
        """What will go with the job. A batch script's GPU holders are named at once, as the grace may be long."""
        if not self._moment.kind.forewarns:
            return []
        kept = [v for v in verdicts if v.action == SPARE and v.evidence == MARK and v.job == self._moment.job]
        kept = [
            v
            for v in kept
            if v.settings.mode in ("enforce", "warn") and (v.process.devices or v.settings.scope == "all")
        ]
        kept = [
            v for v in kept if not self._claims.get(v.process.key, TOLD if v.settings.mode == "enforce" else WARNED)
        ]
        batch = snapshot.output_of(self._moment.job)
        if batch and self._moment.kind.ends:
            return []
        if batch and self._can_append is None and any(not verdict.process.devices for verdict in kept):
            self._can_append = job_output.append(batch, kept[0].process, "")
        return [verdict for verdict in kept if verdict.process.devices or not self._can_append]

    def _forewarn(self, kept: Sequence[Verdict], snapshot: Snapshot) -> None:
        if not kept:
            return
        moment, settings = self._moment, kept[0].settings
        step, enforced = snapshot.records.steps[moment.step or 0], settings.mode == "enforce"
        kept = [verdict for verdict in kept if self._claims.take(verdict.process.key, TOLD if enforced else WARNED)]
        whose = f"the script of job {step.job}" if step.name == "batch" else owner_name(step.job, step.name)
        fate = "will be ended with the job" if enforced else "would be ended with the job under Mode=enforce"
        advice = f" {HOW_TO_FINISH}" * (step.name == "batch")
        what = _counted(kept, f"that {whose} left behind")
        _print(f"{what} {fate}, after up to {settings.grace_seconds:g} s to finish.{advice}")

    def _may_yet_finish(self, verdict: Verdict, snapshot: Snapshot) -> bool:
        process, step = verdict.process, verdict.step
        seconds = FILTER_SECONDS if step and step.session in (0, process.session) else DAEMON_SECONDS
        return not (process.devices or verdict.stake) and snapshot.now < self._moment.time + seconds

    def _say_each(self, verdicts: Sequence[Verdict], claim: str, pattern: str, snapshot: Snapshot) -> None:
        groups: dict[tuple[int, str], list[Verdict]] = {}
        for verdict in verdicts:
            if verdict.job and verdict.reason != "user-asked" and self._claims.take(verdict.process.key, claim):
                groups.setdefault(
                    (verdict.owner if verdict.reason != "job-over" else verdict.job, verdict.reason), []
                ).append(verdict)
        for group in groups.values():
            first, step = group[0], group[0].step
            what, advice = WHAT_AND_ADVICE.get(first.reason, WHAT_AND_ADVICE["job-over"])
            tasks = ", ".join(map(str, sorted({verdict.process.task for verdict in group})))
            whose = owner_name(first.job, step.name if step else None)
            what = what.format(step=whose, task=tasks, node=step and step.node, job=first.job)
            line = f"{pattern.format(what=_counted(group, what))} {advice}"
            printed = self._has_stderr and first.job == self._moment.job and _print(line)
            if not printed and self._moment.writes and (batch := snapshot.output_of(first.job)):
                job_output.append(batch, first.process, f"gpuleash: {printable(line)}\n")


def _counted(verdicts: Sequence[Verdict], what: str) -> str:
    """The GPUs, or failing those a name, so that the user knows what is meant."""
    devices = frozenset().union(*(verdict.stake | verdict.process.devices for verdict in verdicts))
    detail = label(devices) if devices else verdicts[0].process.name if verdicts else ""
    return f"{processes(len(verdicts))} {what} ({detail})"


def _print(line: str) -> bool:
    with contextlib.suppress(OSError):  # The step may be gone.
        return bool(os.write(1, f"gpuleash: {printable(line)}\n".encode()))
    return False
