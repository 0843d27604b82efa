"""Remove the records whose owner is over, and that a complete scan found no process for."""

from __future__ import annotations

from gpuleash.kill import owner
from gpuleash.model import NEVER, Job, Snapshot, Step
from gpuleash.node import records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection


def tidy(snapshot: Snapshot, sought: Collection[int], complete: bool, unfinished: Collection[int] = ()) -> None:
    """`sought` are the steps that the scan looked at, and `unfinished` those that a sweep still has work on."""
    if not snapshot.hook.writes:
        return
    if records.names("claims"):
        from gpuleash.node.history import History

        History(shared=True).tidy()
    for path in snapshot.records.stale:
        records.remove(path)
    if complete:
        needed = _jobs_with_processes(snapshot, sought)
        needed |= _tidy_steps(snapshot, sought, unfinished, needed)
        if snapshot.hook.drains:  # The other hooks do not look at every unmarked process.
            _tidy_jobs(snapshot, needed)


def _jobs_with_processes(snapshot: Snapshot, sought: Collection[int]) -> set[int | None]:
    """Those of a step that was not looked at may have some."""
    marks = {process.step_id for process in snapshot.processes.values()}
    jobs = {process.job for process in snapshot.processes.values()}
    jobs.update(job for step, job in snapshot.records.damaged.items() if step in marks)
    for step in snapshot.records.steps.values():
        if step.id in marks or step.id in snapshot.live or step.id not in sought:
            jobs.add(step.job)
    return jobs


def _tidy_steps(
    snapshot: Snapshot, sought: Collection[int], unfinished: Collection[int], needed: set[int | None]
) -> set[int | None]:
    """Returns the jobs whose batch step's record stays: it names their output, and shows that they had no Epilog."""
    marks, kept = {process.step_id for process in snapshot.processes.values()}, set["int | None"]()
    for step in snapshot.records.steps.values():
        if step.id in snapshot.live or step.id not in sought:
            continue
        if step.name == "batch" and (step.job in needed or owner.job_ended_at(owner.run_of(step), snapshot) is None):
            kept.add(step.job)
        elif step.id not in marks:
            records.remove(records.step_path(step))
        elif step.id == snapshot.hook.step and step.id not in unfinished:
            _mark_swept(step)
    return kept


def _mark_swept(step: Step) -> None:
    try:
        if not (step.keep or step.swept):
            records.write_swept(step)
    except (OSError, records.BadRecord):
        return


def _tidy_jobs(snapshot: Snapshot, needed: set[int | None]) -> None:
    forgotten = {job for job, answer in snapshot.answers.items() if answer.over}
    for record in snapshot.records.every_job():
        # With `keep`, a record that has an end may be serving the job's next run.
        is_closed = (record.ended or 0) > (record.began or 0) and (record.job == snapshot.hook.job or not record.keep)
        if (is_closed or record.job in forgotten) and not (record.job in needed or _may_adopt(record, snapshot)):
            records.remove(records.job_path(record))
            records.remove(records.busy_path(record.job))
            forgotten.add(record.job)
    for job, path in snapshot.records.rubbish:
        if job in forgotten - needed:
            records.remove(path)


def _may_adopt(record: Job, snapshot: Snapshot) -> bool:
    """Under Unowned=adopt, the record is the only exact evidence for a holder that began while the job ran."""
    holders = (
        each for each in snapshot.processes.values() if each.devices and not each.mark and each.uid == record.uid
    )
    return any((record.began or NEVER) < holder.started < (record.ended or NEVER) for holder in holders)
