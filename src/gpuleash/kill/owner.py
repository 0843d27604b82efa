"""Whose a process is, and when that owner ended. A missing record may cost a leak, and never a process."""

from __future__ import annotations

from gpuleash.model import (
    CHOICES,
    COMMAND_RUNS,
    DESCENT,
    LONG_AGO,
    MARK,
    SEEN,
    TERM,
    TICKS_PER_SECOND,
    Frozen,
    JobAnswer,
    JobRun,
    Owner,
    Process,
    Running,
    Settings,
    Snapshot,
    Step,
)
from gpuleash.scan import gpus

# The kinds of owner.
TASK = "task"  # One that has failed, while its step runs on.
HIDDEN_TASK = "hidden task"  # One that Slurm has tried to kill, and cannot see.
STEP = "step"
JOB = "job"
ADOPTING_JOBS = "the jobs that its user had when it began"  # Unowned=adopt
USERS_JOBS = "all its user's jobs"  # Unowned=reap
COMMAND = "command"  # Of `gpuleash run`.
UNKNOWN = "unknown"  # It never ends.

# The log's word for the end of each.
REASONS = {
    TASK: "task-crashed",
    HIDDEN_TASK: "hidden-task",
    STEP: "step-over",
    JOB: "job-over",
    ADOPTING_JOBS: "adopted-job-over",
    USERS_JOBS: "user-has-no-job",
    COMMAND: "command-over",
}


class End(Frozen):
    kind: str  # Of the owner that has ended. A step's process also goes with its job.
    at: float | None  # None if only the fact is known.


def step_of(process: Process, snapshot: Snapshot) -> tuple[int, Step | None] | None:
    """Returns the evidence and the step, if descent or the mark names one.

    A slurmstepd may have no record, and so no step.
    """
    for above in snapshot.ancestors(process):
        if above.is_stepd:
            return DESCENT, snapshot.step_under(above)
    step = snapshot.marked_step(process)
    return (MARK, step) if step else None


def owner_of(process: Process, snapshot: Snapshot) -> Owner | None:
    """Returns the owner that descent or the mark shows. For a process that has neither, see unmarked.py."""
    if snapshot.command:
        return Owner(kind=COMMAND, evidence=DESCENT)
    if not (found := step_of(process, snapshot)):
        return None
    evidence, step = found
    if step is None:
        return Owner(kind=UNKNOWN, evidence=evidence, job=process.job)
    kind = _kind_of_owner(process, evidence, step, snapshot)
    return Owner(kind=kind, evidence=evidence, job=step.job, step=step, task=process.task, runs=(run_of(step),))


def run_of(step: Step) -> JobRun:
    return JobRun(job=step.job, during=step.born, node=step.node)


def _kind_of_owner(process: Process, evidence: int, step: Step, snapshot: Snapshot) -> str:
    """Returns the kind of owner of a process that a step started: its task, the step, or the whole job."""
    if step.id in snapshot.live:
        if evidence == DESCENT:
            return HIDDEN_TASK if _slurms_sigkill_missed(process, step, snapshot) else STEP
        return TASK if _task_has_failed(process, step, snapshot) and _goes_with_it(process, step, snapshot) else STEP
    if snapshot.site.cgroup:  # Slurm is ending all that is in the step's cgroup.
        return JOB
    return STEP if _goes_with_it(process, step, snapshot) else JOB


def _task_has_failed(process: Process, step: Step, snapshot: Snapshot) -> bool:
    return snapshot.occasion.has_just_ended(process) or any(task == process.task for task, _, _ in step.failures)


def is_kept_for_job(step: Step, snapshot: Snapshot) -> bool:
    """Returns whether all that the step leaves is the job's: by GPULEASH=job or ReapAt=job, or as a script's or a
    shell's.
    """
    record = snapshot.records.job(step.job, step.node)
    return step.keep or bool(record and record.keep) or snapshot.settings_of(step.job, step).reap_at == "job"


def reap_at(steps: list[Step], settings: Settings) -> str:
    """Returns the ReapAt of a process of one of these steps. Its user's wish comes before the site's."""
    wishes = [step.reap_at for step in steps if step.reap_at]
    if not wishes or (wishes, settings.reap_at) == (["rank"], "parent"):  # Parent includes rank.
        return settings.reap_at
    return max(wishes, key=CHOICES["reap_at"].index)


def _goes_with_it(process: Process, step: Step, snapshot: Snapshot) -> bool:
    """Returns whether the process goes when its step or task does: it pinned a GPU at that moment, or follows one that
    did.
    """
    if is_kept_for_job(step, snapshot):
        return False
    if was_or_follows_a_leftover(process, snapshot):
        return True
    if not snapshot.occasion.has_just_ended(process):
        return False
    if process.exiting:  # It shows no fds, so it may be a holder that the driver has yet to let go.
        return process.started <= snapshot.occasion.time and process.key not in snapshot.had_no_gpu
    return pins_a_gpu(process, snapshot) and _held_it_at_the_end(process, snapshot)


def pins_a_gpu(process: Process, snapshot: Snapshot) -> bool:
    """Returns whether it pins a GPU.

    A monitor does not. A worker that has inherited a CUDA context does, even if NVML no longer lists its rank.
    """
    is_a_worker = process.forked and "nvidia-uvm" in process.devices and not process.leads_session
    return is_a_worker or bool(gpus.pinned_by(process, snapshot))


def _held_it_at_the_end(holder: Process, snapshot: Snapshot) -> bool:
    """Returns whether it had its GPU when its step or task ended.

    Once srun has returned, the job may ask a daemon of that step to open a GPU, or to start a holder.
    """
    if holder.key in snapshot.had_no_gpu:
        return False
    if snapshot.occasion.came_late:  # Nobody saw who held a GPU when the step ended, but a worker has from its birth.
        return holder.forked and not holder.has_context and holder.started <= snapshot.occasion.time
    # One that turns up after the first scan counts only if the step left no daemon: all else that it left is going too.
    left_a_daemon = any((*key, SEEN) not in snapshot.history for key in snapshot.had_no_gpu)
    return holder.key in snapshot.held_at_first or not left_a_daemon


def was_or_follows_a_leftover(process: Process, snapshot: Snapshot) -> bool:
    """Returns whether a sweep has found it to be one, or it is a holder that one respawned, or a SIGTERM handler's
    helper.
    """
    if snapshot.note(process, SEEN):
        return True
    for above in snapshot.ancestors(process):
        if above.mark == process.mark and snapshot.note(above, SEEN):
            sigterm = snapshot.note(above, TERM)
            after_sigterm = sigterm is not None and process.started >= sigterm.time - 1 / TICKS_PER_SECOND
            return bool(process.devices) or after_sigterm
    return False


def _slurms_sigkill_missed(process: Process, step: Step, snapshot: Snapshot) -> bool:
    had_sigkill = snapshot.occasion.seconds_to_drain is not None and snapshot.occasion.step == step.id
    return had_sigkill and is_hidden_from_linuxproc(process, snapshot)


def is_hidden_from_linuxproc(process: Process, snapshot: Snapshot) -> bool:
    """Returns whether Slurm's signals miss the process.

    linuxproc drops a name with white space and a dead first thread, with all below them, and spares its own name.
    """
    if process.name == "slurmstepd":
        return True
    for each in snapshot.with_ancestors(process):
        if each.is_stepd:
            break
        if each.zombie or any(space in each.name for space in " \t\n\v\f\r"):
            return True
    return False


def ended_at(owner: Owner, snapshot: Snapshot) -> End | None:
    """Returns when the owner ended, or None unless it is known to have."""
    if owner.kind == UNKNOWN:
        return None
    if snapshot.command:
        at = snapshot.command.ended_at
        return None if at == COMMAND_RUNS else End(kind=COMMAND, at=at)
    ends = [end for run in owner.runs if (end := job_ended_at(run, snapshot)) is not None]
    if len(ends) < len(owner.runs):
        return _ended_within_its_job(owner, owner.step, snapshot) if owner.step else None
    if owner.kind == USERS_JOBS:
        return End(kind=USERS_JOBS, at=None)
    return End(kind=ADOPTING_JOBS if owner.kind == ADOPTING_JOBS else JOB, at=max(ends))


def _ended_within_its_job(owner: Owner, step: Step, snapshot: Snapshot) -> End | None:
    occasion = snapshot.occasion
    if occasion.needs_the_controller:
        return None
    if owner.kind == HIDDEN_TASK:  # Slurm drains the node if it stays, so its grace ends before Slurm's patience.
        grace = snapshot.settings_of(step.job, step).grace_seconds
        return End(kind=HIDDEN_TASK, at=occasion.time - max(0, grace - (occasion.seconds_to_drain or 0)))
    if owner.kind == TASK:
        return End(kind=TASK, at=next((at for task, _, at in step.failures if task == owner.task), None))
    if owner.kind == STEP and step.id not in snapshot.live:
        return End(kind=STEP, at=step.ended)
    return None


def job_ended_at(run: JobRun, snapshot: Snapshot) -> float | None:
    """Returns when that run of the job ended, or None unless it is known to have.

    Nothing else says that a job is over.
    """
    by_epilog = None if snapshot.occasion.needs_the_controller else _by_epilog(run, snapshot)
    answer = snapshot.answers.get(run.job)
    if by_epilog is not None or answer is None or answer.asked < run.during:
        return by_epilog
    if answer.over and not snapshot.live_steps(run.job):
        return LONG_AGO if answer.ended is None else answer.ended + 1  # The controller rounds down.
    if requeued_at := _by_count_of_restarts(run, answer):
        return requeued_at
    return _by_requeue(run, answer, snapshot) if _node_saw_it_begin(run, snapshot) else None


def _by_count_of_restarts(run: JobRun, answer: JobAnswer) -> float | None:
    """Returns a time by which an earlier run had ended. An environment may lack the count, so the times must agree."""
    if answer.state not in ("PENDING", "RUNNING") or run.restarts is None or run.restarts >= answer.restarts:
        return None
    at = answer.started or answer.asked
    return at if run.during < at else None


def _by_epilog(run: JobRun, snapshot: Snapshot) -> float | None:
    record = snapshot.records.job(run.job, run.node)
    if record is None or record.ended is None or record.ended < run.during:
        return None
    return None if _has_a_step_from_before(record.ended, run, snapshot) else record.ended


def _by_requeue(run: JobRun, answer: JobAnswer, snapshot: Snapshot) -> float | None:
    """Returns when a requeued run ended whose Epilog was lost, or None.

    The job waits again, or the node and the controller both saw a later run.
    """
    if answer.state == "PENDING":
        return None if snapshot.live_steps(run.job) else answer.asked
    record = snapshot.records.job(run.job, run.node)
    if not (record and record.began and answer.started):
        return None
    ran_again = run.during < min(record.began, answer.started)
    return record.began if ran_again and not _has_a_step_from_before(record.began, run, snapshot) else None


def _has_a_step_from_before(time: float, run: JobRun, snapshot: Snapshot) -> bool:
    return any(step.born <= time and run.node in ("", step.node) for step in snapshot.live_steps(run.job))


def _node_saw_it_begin(run: JobRun, snapshot: Snapshot) -> bool:
    """Returns whether a Prolog or a step had begun that run. A job that is PENDING may never have run at all."""
    record = snapshot.records.job(run.job, run.node)
    beginnings = [step.born for step in snapshot.records.steps_of(run.job)]
    if record is None:
        return any(began <= run.during for began in beginnings)
    return any((record.ended or 0) < began <= run.during for began in (*beginnings, record.began or 0))


def running_jobs(snapshot: Snapshot) -> dict[int, Running]:
    """Returns the jobs that have been on this node, and are not known to be over."""
    runs = [(run_of(step), step.uid) for step in snapshot.records.steps.values()]
    for record in snapshot.records.every_job():
        if record.began and record.uid is not None:
            runs.append((JobRun(job=record.job, during=record.began, node=record.node), record.uid))
    found = [
        Running(job=run.job, uid=uid, began=run.during) for run, uid in runs if job_ended_at(run, snapshot) is None
    ]
    latest_first = sorted([*found, *snapshot.unrecorded], key=lambda running: -running.began)
    return {running.job: running for running in latest_first}
