"""The lines in a job's output. Whoever loses a process reads it there, once, and only when it is true.

While a step runs, the shim passes a hook's stdout on to its stderr. Once a batch job has ended, its output file is
appended to. Where there is neither, the step's end is the last chance, so that is when the user is warned.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time
from collections.abc import Iterable, Sequence

from gpuleash.model import END, MARK, NEVER, SPARE, Decision, Hook, Key, Signal, Snapshot, Step, Turn
from gpuleash.node import proc
from gpuleash.node.gpus import label
from gpuleash.node.history import History
from gpuleash.node.output_file import Append
from gpuleash.report.events import NOTICED_SECONDS
from gpuleash.report.words import owner_name
from gpuleash.text import printable, processes

TOLD, TOLD_OF_CLAIM, WARNED = "told", "told-of-claim", "warned"  # Notes in the history.
FILTER_SECONDS = 3.0  # What holds no GPU and ends by itself this soon, as a log filter does, draws no line.
DAEMON_SECONDS = 0.5  # The same for one that has left its task's session, and so means to stay.
MOST_APPENDS = 8  # Under way at once.
HEAD_START_SECONDS = 0.25  # The longest that signals wait for a line to reach a job's output file.
HOW_TO_KEEP = "To keep them until the job ends, set GPULEASH=job."
HOW_TO_FINISH = "To let background work finish, end the job's script with `wait`."
WHY_IT_WAS_LOST = "{user} was using it, but Slurm has given that GPU to another user. Run a server in a job of its own."
WHAT_AND_ADVICE = {
    "step-over": ("that {step} left behind", HOW_TO_KEEP),
    "task-crashed": ("that task {task} on {node} of {step} left behind when it failed", HOW_TO_KEEP),
    "dead-rank": ("that a dead rank of {step} left behind", HOW_TO_KEEP),
    "parent-gone": ("of {step} whose parent had gone", HOW_TO_KEEP),
    "hidden-task": (
        "of {step} that Slurm's signals could not reach",
        "Slurm cannot see a process with a space in its name: rename the script.",
    ),
    "job-over": ("that job {job} left behind", HOW_TO_FINISH),
}


class JobOutput:
    def __init__(self, history: History, hook: Hook) -> None:
        self._history, self._hook = history, hook
        self._has_stderr = hook.has_stderr
        self._has_said_waiting = False
        self._untold: dict[Key, Decision] = {}  # Being ended, and yet to go.
        self._told_ahead: set[int | None] = set()  # Finished jobs whose line came before a signal.
        self._groups: dict[int, set[int]] = {}  # By uid. They cannot be read of a process that has gone.
        self._appends: list[Append] = []
        self._can_append: bool | None = None

    # What is ended

    def announce(self, due: Sequence[Signal], turn: Turn, in_background: bool) -> None:
        """Tell first those whom nothing keeps from looking the moment that their processes die.

        A running step may then end, and close its stderr. A job that has left the queue waits for no hook.
        """
        snapshot, leftovers = turn.snapshot, _with_their_holders([each.leftover for each in due], turn)
        for leftover in leftovers:
            self._note_groups(leftover)
        if self._has_stderr and not (self._hook.closes_step or self._hook.precedes_work):
            for group in _grouped(self._yet_to_be(TOLD, leftovers, snapshot)):
                if not say_on_stderr(_line("ending {what}.", group, snapshot)):
                    self._untold.update({each.process.key: each for each in group})
        of_finished_jobs = [
            each
            for each in leftovers
            if each.lost_use or (in_background and each.reason == "job-over" and each.job not in self._told_ahead)
        ]
        # Only once, for a process that keeps changing its pid would be gone by the time of each signal.
        self._told_ahead.update(each.job for each in of_finished_jobs)
        for group in _grouped(self._yet_to_be(TOLD, of_finished_jobs, snapshot)):
            self._say("ending {what}.", group, snapshot)
        latest = proc.now() + HEAD_START_SECONDS
        while of_finished_jobs and self._is_appending() and proc.now() < latest:
            time.sleep(0.002)

    def of_signals(self, turn: Turn) -> None:
        """Say "ended" of each leak whose signalled processes have all gone."""
        sent = _with_their_holders([each.leftover for each in turn.sent], turn)
        self._untold.update({each.process.key: each for each in self._yet_to_be(TOLD, sent, turn.snapshot)})
        present = {each.process.key for each in turn.decisions}
        for group in _grouped(self._untold.values()):
            if not any(each.process.key in present or proc.is_alive(*each.process.key) for each in group):
                self._say_ended(group, turn.snapshot)

    def _say_ended(self, group: list[Decision], snapshot: Snapshot) -> None:
        for leftover in group:
            del self._untold[leftover.process.key]
        self._say("ended {what}.", group, snapshot)

    def finish(self, turn: Turn) -> None:
        """Of what is still there, nothing more can be said with truth."""
        for group in _grouped(each for each in list(self._untold.values()) if not proc.is_alive(*each.process.key)):
            self._say_ended(group, turn.snapshot)
        for append in self._appends:
            append.wait()

    # Waits

    def of_waiting(self, leftovers: Sequence[Decision], snapshot: Snapshot) -> None:
        late = snapshot.now > self._hook.time + NOTICED_SECONDS
        if leftovers and late and self._hook.precedes_work and self._has_stderr and not self._has_said_waiting:
            first, self._has_said_waiting = leftovers[0], True
            whose = owner_name(first.job, first.step.name if first.step else None)
            say_on_stderr(f"waiting for {counted(leftovers, f'that {whose} left behind', snapshot)} to go.")

    def holds_up_the_caller(self, turn: Turn) -> bool:
        undecided = any(self._may_yet_finish(each, turn.snapshot) for each in self._to_go_with_the_job(turn))
        return undecided or self._is_appending()

    def is_busy(self, turn: Turn) -> bool:
        return self._warn(turn) or self._is_appending()

    def _is_appending(self) -> bool:
        self._appends = [append for append in self._appends if not append.is_over()]
        return bool(self._appends)

    # What will be ended

    def at_release(self, turn: Turn) -> None:
        self._warn(turn)
        if not self._hook.closes_step:
            return
        snapshot, leftovers = turn.snapshot, [each.leftover for each in turn.awaited]
        for group in _grouped([*self._untold.values(), *self._yet_to_be(TOLD, leftovers, snapshot)]):
            self._say(_when_they_go(group, snapshot), group, snapshot)
        self._untold = {}
        self._forewarn(self._to_go_with_the_job(turn), snapshot)
        self._has_stderr = False

    def _warn(self, turn: Turn) -> bool:
        """Under Mode=warn. Returns whether some are still being given a moment to finish."""
        leftovers = [each for each in turn.decisions if each.action == END and each.settings.mode == "warn"]
        leftovers = [each for each in leftovers if self._hook.writes and not each.enforced]
        leftovers = [each for each in leftovers if self._can_reach_its_user(each, turn.snapshot)]
        leftovers = [each for each in leftovers if not self._history.get(each.process.key, WARNED)]
        staying = [each for each in leftovers if not self._may_yet_finish(each, turn.snapshot)]
        for group in _grouped(self._yet_to_be(WARNED, staying, turn.snapshot)):
            self._say("Mode=enforce would end {what}. Under Mode=warn they run on.", group, turn.snapshot)
        return len(staying) < len(leftovers)

    def _to_go_with_the_job(self, turn: Turn) -> list[Decision]:
        """Those to warn of now. A batch script's GPU holders are named at once, as their grace may be long."""
        snapshot, batch = turn.snapshot, turn.snapshot.output_of(self._hook.job)
        # Under proctrack/cgroup, Slurm is about to end them all, with no grace.
        if not self._hook.closes_step or snapshot.site.cgroup or (batch and self._hook.ends):
            return []
        kept = [each for each in turn.decisions if self._is_kept_and_untold(each)]
        without_gpu = [each for each in kept if not each.process.devices]
        if batch and without_gpu and self._can_append is None:
            self._note_groups(without_gpu[0])
            self._can_append = Append(batch, without_gpu[0].process.gid, self._groups[batch.uid], "").wait()
        return [each for each in kept if each.process.devices or not self._can_append]

    def _is_kept_and_untold(self, decision: Decision) -> bool:
        settings = decision.settings
        if (decision.action, decision.evidence, decision.job) != (SPARE, MARK, self._hook.job):
            return False
        if settings.mode not in ("enforce", "warn") or not (decision.process.devices or settings.scope == "all"):
            return False
        return not self._history.get(decision.process.key, TOLD if settings.mode == "enforce" else WARNED)

    def _forewarn(self, kept: Sequence[Decision], snapshot: Snapshot) -> None:
        step = snapshot.hook_step
        if not (kept and step):
            return
        settings, enforced = kept[0].settings, kept[0].settings.mode == "enforce"
        whose = f"the script of job {step.job}" if step.name == "batch" else owner_name(step.job, step.name)
        untold = self._yet_to_be(TOLD if enforced else WARNED, kept, snapshot)
        what = counted(untold, f"that {whose} left behind", snapshot)
        fate = "will be ended with the job" if enforced else "would be ended with the job under Mode=enforce"
        advice = _advice_for_a_script(step.job, snapshot) if step.name == "batch" else ""
        say_on_stderr(f"{what} {fate}, after up to {settings.grace_seconds:g} s to finish. {advice}".rstrip())

    def _may_yet_finish(self, decision: Decision, snapshot: Snapshot) -> bool:
        process, step = decision.process, decision.step
        seconds = FILTER_SECONDS if step and step.session in (0, process.session) else DAEMON_SECONDS
        return not decision.devices and snapshot.now < self._hook.time + seconds

    # Saying it

    def _yet_to_be(self, note: str, decisions: Iterable[Decision], snapshot: Snapshot) -> list[Decision]:
        """Those of which no sweep has spoken, and this one can. From now on it has."""
        of_jobs = (each for each in decisions if each.job and each.reason != "user-asked" and not each.process.exiting)
        in_reach = (each for each in of_jobs if self._can_reach_its_user(each, snapshot))
        return [each for each in in_reach if self._is_first_to_note(note, each)]

    def _is_first_to_note(self, note: str, decision: Decision) -> bool:
        """That running work loses a process is news, whatever was said of it when its job ended."""
        is_first = self._history.add(decision.process.key, note)
        return (
            self._history.add(decision.process.key, TOLD_OF_CLAIM) if note == TOLD and decision.lost_use else is_first
        )

    def _can_reach_its_user(self, leftover: Decision, snapshot: Snapshot) -> bool:
        """A sweep that cannot must leave the one line to the hook that has the step's stderr."""
        return self._has_stderr_of(leftover) or bool(_outputs_for(leftover, snapshot))

    def _has_stderr_of(self, leftover: Decision) -> bool:
        return self._has_stderr and leftover.job == self._hook.job

    def _note_groups(self, decision: Decision) -> None:
        if not self._groups.get(decision.process.uid):
            self._groups[decision.process.uid] = set()
            with contextlib.suppress(OSError):
                self._groups[decision.process.uid] = proc.groups(decision.process.pid)

    def _say(self, pattern: str, group: list[Decision], snapshot: Snapshot) -> None:
        first, line = group[0], _line(pattern, group, snapshot)
        if self._has_stderr_of(first) and say_on_stderr(line):
            return
        for batch in _outputs_for(first, snapshot):
            if self._hook.writes and len(self._appends) < MOST_APPENDS:
                self._note_groups(first)
                text = f"gpuleash: {printable(line)}\n"
                self._appends.append(Append(batch, first.process.gid, self._groups[first.process.uid], text))


def _outputs_for(leftover: Decision, snapshot: Snapshot) -> list[Step]:
    """The batch steps whose files are to hear of it: its own job's, and that of a job which loses the use of it."""
    jobs = dict.fromkeys([leftover.job, leftover.lost_use.job if leftover.lost_use else None])
    return list(filter(None, map(snapshot.output_of, jobs)))


def _when_they_go(group: list[Decision], snapshot: Snapshot) -> str:
    last = max(group, key=lambda each: each.grace_ends)
    if last.since < NEVER:
        return f"{{what}} will be ended, after up to {max(1, round(last.grace_ends - snapshot.now))} s more to finish."
    return f"{{what}} will be ended {last.settings.grace_seconds:g} s after another step needs a GPU, or the job ends."


def _advice_for_a_script(job: int | None, snapshot: Snapshot) -> str:
    """`wait` would not have helped a job that Slurm signalled, and one with no script has nowhere to put it."""
    batch = snapshot.output_of(job)
    return HOW_TO_FINISH if batch and batch.signals.isdisjoint({signal.SIGTERM, signal.SIGKILL}) else ""


def _with_their_holders(leftovers: list[Decision], turn: Turn) -> list[Decision]:
    """The holders of one owner go in one line, even if their signals come in turns."""
    if not leftovers:
        return []
    keys, owners = {each.process.key for each in leftovers}, {each.owner_id for each in leftovers if each.devices}
    return [
        each
        for each in turn.decisions
        if each.process.key in keys or (each.enforced and each.devices and each.owner_id in owners)
    ]


def _grouped(leftovers: Iterable[Decision]) -> list[list[Decision]]:
    """What a job leaves is one group, whichever of its steps it came from. One that was in use speaks for it."""
    groups: dict[tuple[int | None, str], list[Decision]] = {}
    for each in sorted(leftovers, key=lambda each: not each.lost_use):
        groups.setdefault((each.job if each.reason == "job-over" else each.owner_id, each.reason), []).append(each)
    return list(groups.values())


def _line(pattern: str, group: list[Decision], snapshot: Snapshot) -> str:
    first, step = group[0], group[0].step
    what, advice = WHAT_AND_ADVICE.get(first.reason, WHAT_AND_ADVICE["job-over"])
    if advice == HOW_TO_FINISH:
        advice = _advice_for_a_script(first.job, snapshot)
    if first.lost_use:
        advice = WHY_IT_WAS_LOST.format(user=f"Job {first.lost_use.job}" if first.lost_use.job else "Another job")
    tasks = ", ".join(map(str, sorted({each.process.task for each in group})))
    whose = owner_name(first.job, step.name if step else None)
    what = what.format(step=whose, task=tasks, node=step and step.node, job=first.job)
    said = pattern.format(what=counted(group, what, snapshot))
    # A cgroup keeps nothing.
    return said if advice == HOW_TO_KEEP and snapshot.site.cgroup else f"{said} {advice}".rstrip()


def counted(decisions: Sequence[Decision], what: str, snapshot: Snapshot) -> str:
    """With the GPUs that they pin or, failing those, a name, so that the user knows what is meant."""
    pinned = frozenset[str]().union(*(each.pins for each in decisions))
    detail = label(pinned, snapshot.smi_numbers) if pinned else decisions[0].process.name if decisions else ""
    return f"{processes(len(decisions))} {what} ({detail})"


def say_on_stderr(line: str) -> bool:
    """Returns whether the step got it. The step may be gone, or its pipe full, and this waits for neither."""
    with contextlib.suppress(OSError):
        if select.select([], [1], [], 0)[1]:
            return bool(os.write(1, f"gpuleash: {printable(line)}\n".encode()))
    return False
