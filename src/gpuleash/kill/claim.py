"""A GPU belongs to the job that Slurm gave it to, so no use of a finished job's holder outlasts another user's claim.

It takes NVML's word that the GPU is not empty. To have a GPU open shows nothing, since every rank has them all open.
"""

from __future__ import annotations

from collections.abc import Collection

from gpuleash.kill import owner
from gpuleash.model import CLAIMED, END, Decision, Running, Snapshot, gpu_numbers, slurm_indexes
from gpuleash.scan import gpus


def find(
    decisions: dict[int, Decision], in_use: Collection[int], running: dict[int, Running], snapshot: Snapshot
) -> dict[int, Running]:
    """Returns, for each holder whose use is over, the other user's job that has been given its GPU."""
    if snapshot.memory is None or not in_use:
        return {}
    about_to_be_freed, claims = _pinned_by_what_is_leaving(decisions, in_use), {}
    for holder in filter(_is_a_finished_jobs_holder, map(decisions.__getitem__, in_use)):
        for job in (job for job in running.values() if job.uid != holder.process.uid):
            contested = _contested(holder, job, running, snapshot) - snapshot.memory.unread
            if not gpus.where_listed(holder.process, snapshot):
                contested = _where_nobody_else_can_be(contested - about_to_be_freed, holder, job, running, snapshot)
            if contested:
                claims[holder.process.pid] = job
    return claims


def _pinned_by_what_is_leaving(decisions: dict[int, Decision], in_use: Collection[int]) -> set[int]:
    leaving = (each for pid, each in decisions.items() if each.action == END and pid not in in_use)
    return {gpu for each in leaving for gpu in gpu_numbers(each.pins)}


def _is_a_finished_jobs_holder(leftover: Decision) -> bool:
    return bool(leftover.process.devices) and leftover.ended in (owner.JOB, owner.ADOPTING_JOBS)


def _contested(holder: Decision, job: Running, running: dict[int, Running], snapshot: Snapshot) -> set[int]:
    """Returns the GPUs that the holder pins, that the job was given, and of which the holder's user has no share."""
    pinned, minors = set(gpu_numbers(gpus.pinned_by(holder.process, snapshot))), snapshot.site.minors or ()
    users_jobs = [each for each in running.values() if each.uid == holder.process.uid]
    contested = set()
    for index in _indexes_of(job.job, snapshot).difference(*(_indexes_of(each.job, snapshot) for each in users_jobs)):
        device = set(minors[index : index + 1])
        is_a_whole_gpu = sum(minor in device for minor in minors) == 1
        # Under MIG, or where the order of the GPUs is unknown, pins do not say which index the holder is on.
        if is_a_whole_gpu or index in _indexes_it_was_started_with(holder, users_jobs, snapshot):
            contested |= pinned & device if device else pinned
    return contested


def _indexes_of(job: int | None, snapshot: Snapshot) -> frozenset[int]:
    return slurm_indexes(gpus.indexes_of_job(job, snapshot) or "")


def _indexes_it_was_started_with(holder: Decision, users_jobs: list[Running], snapshot: Snapshot) -> frozenset[int]:
    """Returns those of its own job, or none if it may have been started for another of its user's jobs with GPUs."""
    process = holder.process
    top = [each for each in snapshot.with_ancestors(process) if each.uid == process.uid][-1]
    for job in (job for job in users_jobs if gpus.indexes_of_job(job.job, snapshot) != ""):
        if process.job == job.job or process.started > holder.since or top.started < job.began < process.started:
            return frozenset()
    return _indexes_of(holder.job, snapshot) or slurm_indexes(process.gpus)


def _where_nobody_else_can_be(
    contested: set[int], holder: Decision, job: Running, running: dict[int, Running], snapshot: Snapshot
) -> set[int]:
    """Returns those of the GPUs whose memory can only be the holder's.

    Where NVML does not list the holder, as in a pod, memory is taken for its own only if no running job's can be.
    """
    if not _had_started_nothing(job, holder, snapshot):
        return set()
    for other in running.keys() - {job.job}:
        given = gpus.given_to_job(other, snapshot)
        contested = set() if given is None else contested - given
    return contested


def _had_started_nothing(job: Running, holder: Decision, snapshot: Snapshot) -> bool:
    """Returns whether the job has yet to run anything here, or a sweep found the holder in its way back then."""
    earlier = snapshot.note(holder.process, CLAIMED)
    if earlier and earlier.job == job.job:
        return True
    has_run_a_step = any(step.id != snapshot.occasion.step for step in snapshot.records.steps_of(job.job))
    return snapshot.waiting_job == job.job and not has_run_a_step
