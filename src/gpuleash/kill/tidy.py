"""Remove the records whose owner is over, and that a complete look found no carrier for."""

from __future__ import annotations

from gpuleash.model import NEVER, Snapshot
from gpuleash.node import records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection


def tidy(snapshot: Snapshot, sought: Collection[int], complete: bool, unfinished: Collection[int] = ()) -> None:
    """`unfinished` are the steps that a sweep still has work on."""
    recorded, moment = snapshot.records, snapshot.moment
    if not moment.writes:
        return
    if records.names("claims"):
        from gpuleash.node.claims import Claims

        Claims(shared=True).tidy()
    for path in recorded.stale:
        records.remove(path)
    if not complete:
        return
    carried = {process.step_id for process in snapshot.suspects.values()}
    in_use = {process.job for process in snapshot.suspects.values()}
    in_use.update(job for step, job in recorded.damaged.items() if step in carried)
    in_use.update(
        s.job for s in recorded.steps.values() if s.id in carried or s.id in snapshot.live or s.id not in sought
    )
    for step in recorded.steps.values():
        if step.id in snapshot.live or step.id not in sought:
            continue
        # A batch step's record names the job's output, and shows that the job has not had its Epilog.
        awaited = step.name == "batch" and (step.job in in_use or snapshot.job_end(step) is None)
        if awaited:
            in_use.add(step.job)
        elif step.id not in carried:
            records.remove(records.step_path(step))
        elif not (step.keep or step.swept or step.id in unfinished) and step.id == moment.step:
            try:  # noqa: SIM105  (contextlib is too slow to import for a clean hook)
                records.write_swept(step)
            except (OSError, records.BadRecord):
                pass
    if not moment.kind.drains:  # The others do not look at every stranger.
        return
    unmarked = [process for process in snapshot.suspects.values() if process.devices and not process.mark]
    done = {job for job, answer in snapshot.answers.items() if answer.over}
    for job in (job for each in recorded.jobs.values() for job in each):
        # With `keep`, a record that has an end may be serving the job's next run.
        over = job.ended and job.ended > (job.began or 0) and (job.job == moment.job or not job.keep)
        # Under Unowned=adopt, it is the only exact evidence for a holder that began while the job ran.
        adopts = any(p.uid == job.uid and (job.began or NEVER) < p.started < (job.ended or NEVER) for p in unmarked)
        if job.job not in in_use and not adopts and (over or job.job in done):
            records.remove(records.job_path(job))
            records.remove(records.busy_path(job.job))
            done.add(job.job)
    for job_id, path in recorded.rubbish:
        if job_id in done - in_use:
            records.remove(path)
