"""Decide: the kill rule, as a pure function from a snapshot to one verdict per process.

docs/kill-rule.md has the same five rows in prose. The first that fits decides. Unknown means alive.
"""

from __future__ import annotations

from typing import NamedTuple

from gpuleash import moments
from gpuleash.model import LONG_AGO, Snapshot
from gpuleash.node import accounts
from gpuleash.node.proc import Process
from gpuleash.node.state import Step, step_id, task_of
from gpuleash.observe.observer import is_multiplexer
from gpuleash.observe.scan import is_stepd
from gpuleash.settings import Settings

END, SPARE, REPORT, CANNOT_SEE = "end", "spare", "report", "cannot-see"
SLURM_PROGRAMS = ("slurmd", "slurmstepd", "slurmctld", "slurmdbd", "slurmscriptd")

# The keys are part of the log's format.
REASONS = {
    "system": "it is PID 1, or Slurm's or gpuleash's own",
    "exempt": "it is exempt in the settings",
    "maybe-exempt": "its program or its user's name cannot be read, and it may be exempt",
    "mps-server": "it is an MPS server that a system daemon runs for its user",
    "step-live": "its step is running",
    "kept-for-job": "it belongs to its job, which is not known to be over",
    "job-not-over": "its job is not known to be over",
    "shared-terminal": "it is or runs in a tmux or screen server, and its user has another interactive job here",
    "no-gpu": "it holds no GPU and supervises no holder",
    "task-crashed": "its task died abnormally",
    "hidden-task": "Slurm sent its step SIGKILL, and linuxproc cannot see it",
    "step-over": "its step is over",
    "job-over": "its job is over",
    "unowned": "no job is known to have started it",
    "user-has-no-job": "no job started it, its user has no job on this node, and Unowned=reap",
    "unreadable": "it cannot be read",
}


class Verdict(NamedTuple):
    process: Process
    action: str
    row: int
    reason: str
    job: int | None = None
    step: Step | None = None
    since: float | None = None  # When the grace began. None: when a sweep first saw it.
    urgent: bool = True  # It holds a GPU or supervises a holder. The rest goes after these.
    shared: bool = False  # It is, or runs in, a tmux or screen server.

    @property
    def owner(self) -> tuple[int | None, int | None, int]:
        """Job, step and uid. What has the same owner is one leak."""
        return self.job, self.step.id if self.step else None, self.process.uid


def decide(snapshot: Snapshot, settings: Settings) -> list[Verdict]:
    families = _orphan_families(snapshot)
    verdicts = {pid: _first_row(p, snapshot, settings, families) for pid, p in snapshot.suspects.items()}
    _spare_shared_terminals(verdicts, snapshot)
    wanted = _holders_and_supervisors(verdicts, snapshot)
    return [
        verdict if pid in wanted else _without_gpu(verdict, snapshot, settings) for pid, verdict in verdicts.items()
    ]


def _first_row(process: Process, snapshot: Snapshot, settings: Settings, families: dict[int, Process]) -> Verdict:
    above = snapshot.ancestors(process)
    stepd = next(filter(is_stepd, above), None)
    step = snapshot.stepds.get(stepd.pid) if stepd else snapshot.marked_step(process)
    if reason := _untouchable(process, above, step, snapshot):
        return Verdict(process, SPARE, 1, reason, step.job if step else None, step)
    if stepd and not step:  # Older than the shim, or the extern step: nothing says that it is over.
        return Verdict(process, SPARE, 2, "step-live", process.job)
    if step:
        verdict = _of_step(process, step, 2 if stepd else 3, above, snapshot, settings)
    else:
        verdict = _of_no_step(process, families.get(process.pid), snapshot, settings)
    if verdict.action == END and process.start is None:  # With no start time it has no identity to signal.
        return verdict._replace(action=CANNOT_SEE, reason="unreadable")
    unknown_program = snapshot.exempt_programs and process.program is None and not process.exiting
    if verdict.action == END and (unknown_program or process.uid in snapshot.maybe_exempt_uids):
        return verdict._replace(action=CANNOT_SEE, row=1, reason="maybe-exempt")
    return verdict


def _untouchable(process: Process, above: list[Process], step: Step | None, snapshot: Snapshot) -> str | None:
    """Row 1. Kernel threads never reach the snapshot."""
    if process.pid == 1 or process.pid in snapshot.own or any(p.pid == snapshot.sweeper for p in (process, *above)):
        return "system"
    if process.uid == 0:
        nearest = next((p for p in (process, *above) if p.uid == 0 and p.program_name in SLURM_PROGRAMS), None)
        # Under slurmstepd, root's processes are Slurm's helpers, unless the step itself is root's.
        if nearest and (nearest is process or not (is_stepd(nearest) and step and step.uid == 0)):
            return "system"
    if process.uid in snapshot.exempt_uids or process.program in snapshot.exempt_programs:
        return "exempt"
    if not step and above and not accounts.is_ordinary(above[0].uid, snapshot.uid_min):
        return "mps-server" if above[0].name == "nvidia-cuda-mps" else None
    return None


def _of_step(
    process: Process, step: Step, row: int, above: list[Process], snapshot: Snapshot, settings: Settings
) -> Verdict:
    """Rows 2 and 3."""

    def verdict(action: str, reason: str, since: float | None = None) -> Verdict:
        return Verdict(process, action, row, reason, step.job, step, since)

    moment, job = snapshot.moment, snapshot.records.job(step.job, step.node)
    kept = step.keep or settings.reap_at == "job" or bool(job and job.keep)
    if step.id in snapshot.live:
        if step.id != moment.step:
            return verdict(SPARE, "step-live")
        if moment.name == moments.STEP_KILLED and row == 2 and _hidden_from_linuxproc(process, above):
            return verdict(END, "hidden-task", moment.time)
        crashed = moment.name == moments.AFTER_TASK and step_id(process.mark) == step.id
        if crashed and row == 3 and task_of(process.mark) == moment.task and not kept:
            return verdict(END, "task-crashed", moment.time)
        return verdict(SPARE, "step-live")
    job_end = snapshot.job_end(step)
    if job_end is not None:
        return verdict(END, "job-over", job_end if kept or step.ended is None else min(step.ended, job_end))
    if kept or (moment.only_uid is not None and moment.name == moments.REAP):
        return verdict(SPARE, "kept-for-job" if kept else "job-not-over")
    if step.ended is None and row == 2:
        return verdict(SPARE, "step-live")
    if step.swept and any(_is_spared_daemon(ancestor, step, snapshot) for ancestor in above):
        return verdict(SPARE, "kept-for-job")
    return verdict(END, "step-over", step.ended)


def _is_spared_daemon(process: Process, step: Step, snapshot: Snapshot) -> bool:
    """After `srun ray start`, the actors of later steps are children of its daemons, and carry the old mark."""
    return snapshot.marked_step(process) is step and not process.devices and process.key not in snapshot.signalled


def _hidden_from_linuxproc(process: Process, above: list[Process]) -> bool:
    """linuxproc drops a name with white space and a dead first thread, with all below them, and spares its own name."""
    line = [process, *above[: next(i for i, p in enumerate(above) if is_stepd(p))]]
    return process.name == "slurmstepd" or any(p.zombie or any(c in p.name for c in " \t\n\v\f\r") for p in line)


def _orphan_families(snapshot: Snapshot) -> dict[int, Process]:
    """Row 4: for each process in an orphan's family that holds a GPU and has no terminal, that orphan."""
    members: dict[int, list[Process]] = {}
    for process in snapshot.suspects.values():
        orphan = next((p for p in (process, *snapshot.ancestors(process)) if _is_orphan(p, snapshot)), None)
        if orphan and orphan.job is not None and orphan.uid == process.uid and not snapshot.marked_step(orphan):
            members.setdefault(orphan.pid, []).append(process)
    families = {}
    for pid, family in members.items():
        orphan = snapshot.tree[pid]
        recorded_job = snapshot.records.damaged.get(step_id(orphan.mark), orphan.job)
        elsewhere = orphan.cluster and snapshot.moment.cluster and orphan.cluster != snapshot.moment.cluster
        if elsewhere or recorded_job != orphan.job or any(p.terminal or p.start is None for p in family):
            continue
        if any(p.devices for p in family):
            families.update({p.pid: orphan for p in family})
    return families


def _is_orphan(process: Process, snapshot: Snapshot) -> bool:
    if not accounts.is_ordinary(process.uid, snapshot.uid_min):
        return False
    parent = snapshot.tree.get(process.ppid)
    if parent and parent.ppid == 1 and parent.uid == process.uid and parent.name == "systemd":
        return parent.job is None  # systemd --user adopts its user's orphans.
    return process.ppid == 1


def _of_no_step(process: Process, orphan: Process | None, snapshot: Snapshot, settings: Settings) -> Verdict:
    """Rows 4 and 5."""
    if orphan and orphan.job is not None and (verdict := _of_family(process, orphan, orphan.job, snapshot)):
        return verdict
    if process.key in snapshot.signalled:  # SIGTERM may have ended the orphan that was its evidence.
        job = snapshot.signalled[process.key]
        return Verdict(process, END, 4 if job else 5, "job-over" if job else "user-has-no-job", job)
    if not process.devices:
        return Verdict(process, CANNOT_SEE, 5, "unreadable") if process.unseen else Verdict(process, SPARE, 5, "no-gpu")
    confirmed = snapshot.jobless.get(process.uid, LONG_AGO)
    if (
        settings.unowned == "reap"
        and accounts.is_ordinary(process.uid, snapshot.uid_min)
        and process.started < confirmed
    ):
        return Verdict(process, END, 5, "user-has-no-job")
    return Verdict(process, REPORT, 5, "unowned")


def _of_family(process: Process, orphan: Process, job: int, snapshot: Snapshot) -> Verdict | None:
    """None if the orphan began after its job ended: the variable is then only stale."""
    ended = snapshot.epilog_time(job, "", orphan.started)
    if ended is not None and not any(step.born <= ended for step in snapshot.live_steps(job)):
        return Verdict(process, END, 4, "job-over", job, since=ended)
    answer, first_hook = snapshot.answers.get(job), snapshot.records.first_hook
    # With PrivateData=jobs, the controller answers for another user's job as it does for a forgotten one.
    may_be_hidden = snapshot.moment.only_uid is not None and orphan.job_uid not in (None, orphan.uid)
    if answer is None or not answer.over or snapshot.live_steps(job) or (may_be_hidden and answer.ended is None):
        return Verdict(process, SPARE, 4, "job-not-over", job)
    cutoff = answer.asked if first_hook is None else first_hook
    if answer.ended is not None:
        # The controller rounds down to whole seconds. Once hooks were running, the Epilog has had its exact say.
        cutoff = max(answer.ended, min(answer.ended + 1, cutoff))
    if orphan.started > min(cutoff, answer.asked):
        return None
    return Verdict(process, END, 4, "job-over", job, since=LONG_AGO if answer.ended is None else answer.ended + 1)


def _spare_shared_terminals(verdicts: dict[int, Verdict], snapshot: Snapshot) -> None:
    """A server carries the mark of the job that started it, and hands it to the panes that other jobs open."""
    servers = {pid: v.process.uid for pid, v in verdicts.items() if v.row == 3 and is_multiplexer(v.process)}
    if not servers:
        return
    interactive = [step for step in snapshot.records.steps.values() if step.interactive]
    for pid, verdict in verdicts.items():
        process = verdict.process
        links = {pid, process.multiplexer or 0, *(p.pid for p in snapshot.ancestors(process))}
        if verdict.action != END or verdict.row != 3 or all(servers.get(link) != process.uid for link in links):
            continue
        ends = [snapshot.job_end(step) for step in interactive if step.uid == process.uid and step.job != verdict.job]
        if None in ends:
            verdicts[pid] = verdict._replace(action=SPARE, reason="shared-terminal", shared=True)
        else:  # The grace counts from the last job that could have been using it.
            since = max((time for time in (verdict.since, *ends) if time is not None), default=None)
            verdicts[pid] = verdict._replace(since=since, shared=True)


def _holders_and_supervisors(verdicts: dict[int, Verdict], snapshot: Snapshot) -> set[int]:
    """The condemned that hold a GPU, and their ancestors of the same owner, which would respawn them."""
    wanted: set[int] = set()
    for pid, verdict in verdicts.items():
        process = verdict.process
        if verdict.action != END:
            continue
        parent = snapshot.suspects.get(process.ppid)
        # A worker that a supervisor starts after its SIGTERM may not have opened the GPU yet.
        respawned = parent and parent.key in snapshot.signalled and process.started > (verdict.since or 0)
        if verdict.reason == "hidden-task" or process.key in snapshot.signalled or (respawned and verdict.step):
            wanted.add(pid)
        if process.devices:
            wanted.add(pid)
            for ancestor in snapshot.ancestors(process) if verdict.row != 5 else ():
                other = verdicts.get(ancestor.pid)
                if other and other.action == END and (other.job, other.step) == (verdict.job, verdict.step):
                    wanted.add(ancestor.pid)
    return wanted


def _without_gpu(verdict: Verdict, snapshot: Snapshot, settings: Settings) -> Verdict:
    """What holds no GPU lives until its job ends, and with Scope=gpu for good."""
    if verdict.action != END:
        return verdict
    if verdict.reason == "job-over" and settings.scope == "all":
        if verdict.step is None:  # Row 4's evidence goes with its holders, so the family ends together.
            return verdict
        since = verdict.since if verdict.shared else snapshot.job_end(verdict.step)
        return verdict._replace(urgent=False, since=since)
    if verdict.process.unseen:
        return verdict._replace(action=CANNOT_SEE, reason="unreadable")
    return verdict._replace(action=SPARE, reason="no-gpu")
