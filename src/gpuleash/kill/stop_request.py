"""Whether a leftover has had a request to stop already. A second SIGTERM makes many programs abandon their save."""

from __future__ import annotations

from gpuleash.kill import owner
from gpuleash.model import Command, Decision, Process, Snapshot, Step

SIGTERM, SIGCONT = 15, 18
# SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGTERM, SIGXCPU and the real-time signals.
STOP_REQUESTS = {1, 2, 3, 10, 12, 14, SIGTERM, 24, *range(34, 65)}
CANCEL_SECONDS = 2.0  # When Slurm cancels a step, its SIGTERM follows its SIGCONT within this.


def with_requests(leftover: Decision, snapshot: Snapshot) -> Decision:
    """The decision, with what is known of the requests that others than gpuleash have sent."""
    if snapshot.command:
        return _under_run(leftover, snapshot.command)
    if leftover.owner.kind == owner.HIDDEN_TASK:
        return leftover.but(missed_request=True)
    if leftover.step is None or leftover.step.id in snapshot.live:
        return _while_the_step_runs(leftover)
    process, step, sent = leftover.process, leftover.step, _slurms_signals(leftover, leftover.step)
    if SIGTERM in sent and _knows_whom_sigterm_reached(step):
        return leftover.but(sigterm_at=sent[SIGTERM]) if _linuxproc_saw(process, step, snapshot) else leftover
    return leftover.but(may_have_had_request=_may_have_had_one(leftover, step))


def _under_run(leftover: Decision, command: Command) -> Decision:
    """What holds no GPU may be a filter for a holder's output, so a request that it missed is not made good."""
    pid = leftover.process.pid
    is_the_work = bool(leftover.devices) or pid == command.pid or not command.left_a_holder
    return leftover.but(
        sigterm_at=command.ended_at if pid in command.had_sigterm else None,
        may_have_had_request=pid in command.may_have_had_request,
        missed_request=is_the_work and pid in command.missed_request,
    )


def _while_the_step_runs(leftover: Decision) -> Decision:
    """A task that has failed may have died of a request that its children got too."""
    if leftover.step is None or leftover.owner.kind != owner.TASK:
        return leftover
    return leftover.but(may_have_had_request=_may_have_had_one(leftover, leftover.step))


def _lately(leftover: Decision) -> float:
    """A request from before this time has had a whole grace already."""
    return leftover.since - max(leftover.settings.grace_seconds, 1)


def _slurms_signals(leftover: Decision, step: Step) -> dict[int, float]:
    """The signals that Slurm sent the step lately, and while the process lived, with their times."""
    since = max(_lately(leftover), leftover.process.started)
    return {number: time for number, time in step.signals if time >= since}


def _knows_whom_sigterm_reached(step: Step) -> bool:
    """At Slurm's SIGCONT the shim lists the node's orphans. slurmstepd is one, so a list without it is no list."""
    times = dict(step.signals)
    return step.stepd[0] in step.orphans and abs(times[SIGTERM] - times.get(SIGCONT, 0)) < CANCEL_SECONDS


def _linuxproc_saw(process: Process, step: Step, snapshot: Snapshot) -> bool:
    """linuxproc signals only slurmstepd's descendants, and not all of those."""
    was_an_orphan = any(each.pid in step.orphans for each in snapshot.with_ancestors(process))
    return not (was_an_orphan or owner.is_hidden_from_linuxproc(process, snapshot))


def _may_have_had_one(leftover: Decision, step: Step) -> bool:
    process = leftover.process
    slurm_sent_one = not STOP_REQUESTS.isdisjoint(_slurms_signals(leftover, step))
    if slurm_sent_one and process.handles_term is not False:
        return True
    ran_beside_its_task = step.session in (0, process.session) and not process.forked  # A daemon leaves the session.
    ended_lately = step.ended is None or step.ended >= _lately(leftover)
    return ran_beside_its_task and ended_lately and (slurm_sent_one or _task_died_of_one(process, step))


def _task_died_of_one(process: Process, step: Step) -> bool:
    """A shell passes on its child's death by signal N as the exit code 128 + N."""
    statuses = (status for task, status, _ in step.failures if task == process.task)
    return any((status & 0x7F or (status >> 8) - 128) in STOP_REQUESTS for status in statuses)
