"""What a hook asks the controller. It asks once, and only about what the node cannot settle."""

from __future__ import annotations

from collections.abc import Sequence

from gpuleash.kill import owner
from gpuleash.model import END, ENVIRONMENT, MARK, NEVER, REPORT, SPARE, Decision, Snapshot, Turn


def jobs_to_ask_about(decisions: Sequence[Decision], snapshot: Snapshot) -> set[int]:
    hook = snapshot.hook
    spared = [each for each in decisions if each.process.devices and each.action != END]
    jobs = {each.job for each in spared if each.job and each.evidence in (MARK, ENVIRONMENT)}
    jobs.update(job for each in decisions for job in each.jobs)
    if hook.audits_records:  # After a lost Epilog, nothing else would ever ask.
        jobs.update(owner.running_jobs(snapshot), (job for job, _ in snapshot.records.rubbish))
        jobs.update(record.job for record in snapshot.records.every_job() if record.keep or record.awaits_epilog)
    jobs = _in_doubt(jobs, snapshot)
    return jobs | _in_doubt(_other_jobs_of_their_users(jobs, snapshot), snapshot)


def jobs_that_may_be_ending(turn: Turn) -> set[int]:
    """Returns the jobs with a leftover that has had a whole grace's time, and stays only because its job seems to run.

    A cancelled job has no Epilog while its slurmstepd waits for output that a leftover holds open.
    """
    snapshot = turn.snapshot
    staying = (each for each in turn.owned if each.since == NEVER)
    overdue = (each for each in staying if snapshot.now > snapshot.hook.time + each.settings.grace_seconds)
    return {each.job for each in overdue if each.job} - snapshot.answers.keys()


def _in_doubt(jobs: set[int], snapshot: Snapshot) -> set[int]:
    hook = snapshot.hook
    wanted = (job for job in jobs - snapshot.answers.keys() if hook.only_job in (None, job))
    return {job for job in wanted if _seconds_with_no_step(job, snapshot) >= hook.asks_after}


def _other_jobs_of_their_users(jobs: set[int], snapshot: Snapshot) -> set[int]:
    """Whatever cost one job its Epilog may have cost these theirs, and they would seem to have its leftovers in use."""
    running = owner.running_jobs(snapshot)
    users = {running[job].uid for job in jobs & running.keys()}
    return {job for job, each in running.items() if each.uid in users and job != snapshot.hook.job}


def _seconds_with_no_step(job: int, snapshot: Snapshot) -> float:
    if snapshot.live_steps(job):
        return -1
    return snapshot.now - max((step.ended or step.born for step in snapshot.records.steps_of(job)), default=0)


def users_to_ask_about(decisions: Sequence[Decision], snapshot: Snapshot) -> set[int]:
    """Under Unowned=adopt or reap, the users who have a holder that no job is known to have started."""
    hook, every = snapshot.hook, (snapshot.settings, *snapshot.settings.partitions.values())
    if hook.only_job is not None or hook.needs_the_controller:
        return set()
    if all(settings.unowned == "report" for settings in every):
        return set()
    # An orphan whose job turns out to have ended before it began is unowned too.
    unowned = (each.process for each in decisions if each.action == REPORT or _rests_on_its_environment(each))
    return {process.uid for process in unowned if snapshot.is_a_person(process.uid)}


def _rests_on_its_environment(decision: Decision) -> bool:
    return decision.action == SPARE and decision.evidence == ENVIRONMENT and not decision.ended
