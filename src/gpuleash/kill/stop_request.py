"""How a leftover's owner ended: after a request to stop, or in a crash.

After a request, a leftover may be saving its work, and a second SIGTERM makes many programs abandon that. Nobody can
tell which processes a request reached, so it is one bit for a whole step. After a crash, nobody has asked it anything.
"""

from __future__ import annotations

from gpuleash.kill import owner
from gpuleash.model import GRACE_BEGAN, NEVER, Command, Decision, Snapshot, Step
from gpuleash.scan import gpus

# SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGTERM, SIGXCPU and the real-time signals.
STOP_REQUESTS = frozenset({1, 2, 3, 10, 12, 14, 15, 24, *range(34, 65)})
CRASHES = frozenset(range(1, 65)) - STOP_REQUESTS


def with_how_its_owner_ended(leftover: Decision, snapshot: Snapshot) -> Decision:
    """Returns the decision, with what is known of requests to stop and of a crash."""
    step = leftover.step
    if snapshot.command:
        return _under_run(leftover, snapshot.command)
    if leftover.owner.kind == owner.HIDDEN_TASK:
        return leftover.but(missed_request=True)
    if step is None or not leftover.ended:
        return leftover
    if was_asked_to_stop(step, snapshot):
        return leftover.but(may_have_had_request=True, since=_start_of_grace(leftover, step, snapshot))
    return leftover.but(owner_crashed=_its_task_crashed(leftover, step))


def _under_run(leftover: Decision, command: Command) -> Decision:
    """Returns the decision, with what `gpuleash run` knows of the signals that reached the process.

    What holds no GPU may be a filter for a holder's output, so a request that it missed is not made good.
    """
    pid = leftover.process.pid
    is_the_work = bool(leftover.devices) or pid == command.pid or not command.left_a_holder
    return leftover.but(
        sigterm_at=command.ended_at if pid in command.had_sigterm else None,
        may_have_had_request=pid in command.may_have_had_request,
        missed_request=is_the_work and pid in command.missed_request,
        owner_crashed=command.crashed,
    )


def was_asked_to_stop(step: Step, snapshot: Snapshot) -> bool:
    """Returns whether Slurm sent it a request, a task died of one, or its slurmstepd died, which sends SIGTERM."""
    signals = step.signals | {_fatal_signal(status) for _, status, _ in step.failures}
    return not STOP_REQUESTS.isdisjoint(signals) or (step.ended is None and step.id not in snapshot.live)


def _its_task_crashed(leftover: Decision, step: Step) -> bool:
    """Returns whether the task that started it crashed.

    What a job has kept from one of its steps is the job's, and only the batch script's crash is the job's own.
    """
    if leftover.owner.kind == owner.JOB and step.name != "batch":
        return False
    return any(_fatal_signal(status) in CRASHES for task, status, _ in step.failures if task == leftover.process.task)


def _fatal_signal(wait_status: int) -> int:
    """Returns the signal that ended a task, or no signal's number. A shell reports its child's as exit code 128 + N."""
    return wait_status & 0x7F or (wait_status >> 8) - 128


def _start_of_grace(leftover: Decision, step: Step, snapshot: Snapshot) -> float:
    """Returns when its grace began, or NEVER if it has yet to.

    A job that has been warned runs on, and its save may take as long as nobody needs the GPU.
    """
    if began := snapshot.note(leftover.process, GRACE_BEGAN):
        return began.time
    if (job_ended := owner.job_ended_at(owner.run_of(step), snapshot)) is not None:
        return job_ended
    answer = snapshot.answers.get(step.job)
    if leftover.asked_for or (answer and answer.state not in ("RUNNING", "SUSPENDED")):
        return leftover.since  # A leftover that holds a cancelled step's output keeps the Epilog from running.
    is_wanted = snapshot.waiting_job is not None and gpus.is_on_the_callers_gpus(leftover, snapshot)
    return snapshot.occasion.time if is_wanted and leftover.pins else NEVER
