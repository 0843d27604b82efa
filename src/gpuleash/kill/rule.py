"""A process gets a signal only if its owner has ended, it is not exempt, and no running work has it in use.

What cannot be read counts as running, in use and busy. timing.py says when each signal is due.
"""

from __future__ import annotations

from gpuleash.kill import claim, dead_ends, exempt, in_use, on_request, orphans, owner, stop_request, unmarked
from gpuleash.model import (
    CANNOT_SEE,
    DESCENT,
    END,
    ENVIRONMENT,
    EXEMPT,
    IN_USE,
    MARK,
    NEVER,
    NO_LONGER_IN_USE,
    REPORT,
    SEEN,
    SPARE,
    TERM,
    Decision,
    Owner,
    Process,
    Running,
    Snapshot,
    Step,
)
from gpuleash.scan import gpus


def decide(snapshot: Snapshot) -> list[Decision]:
    """Returns one decision for each of the snapshot's processes."""
    running = owner.running_jobs(snapshot)
    decisions = _by_owners(running, snapshot)
    for pid, decision in decisions.items():
        decisions[pid] = on_request.if_asked_for(_if_dead_rank(decision, snapshot), snapshot)
    decisions |= orphans.ended_for_losing_their_parent(decisions, snapshot)
    _add_supervisors(decisions, snapshot)
    for pid, decision in decisions.items():
        decision = exempt.unless_exempt(decision, snapshot)
        decisions[pid] = _with_how_it_was_left(decision, snapshot) if decision.action == END else decision
    decisions = _spare_what_is_in_use(decisions, running, snapshot)
    return [
        each.but(enforced=True) if exempt.may_signal(each, snapshot.occasion) else each for each in decisions.values()
    ]


def _by_owners(running: dict[int, Running], snapshot: Snapshot) -> dict[int, Decision]:
    """Returns, by pid, what follows from each process's owner alone."""
    processes, dead_end_at = snapshot.processes, dead_ends.find(snapshot)
    owners = {pid: found for pid, process in processes.items() if (found := owner.owner_of(process, snapshot))}
    owners |= unmarked.owners([process for pid, process in processes.items() if pid not in owners], running, snapshot)
    return {pid: _by_owner(each, owners[pid], dead_end_at.get(pid, NEVER), snapshot) for pid, each in processes.items()}


def _by_owner(process: Process, whose: Owner, dead_end_at: float, snapshot: Snapshot) -> Decision:
    decision = Decision(
        process=process,
        owner=whose,
        settings=snapshot.settings_of(whose.job, whose.step),
        action=SPARE,
        reason="",
        evidence=whose.evidence,
        jobs=tuple(run.job for run in whose.runs) if whose.kind == owner.ADOPTING_JOBS else (),
        devices=process.devices,
        pins=gpus.pinned_by(process, snapshot),
        is_dead_ranks_worker=unmarked.is_orphan(process, snapshot)
        and dead_ends.is_dead_ranks_worker(process, snapshot),
        dead_end_at=dead_end_at,
    )
    end = owner.ended_at(whose, snapshot)
    if process.exiting:  # Without NVML's word, it is waited for and never drains the node.
        pins = gpus.pinned_while_exiting(process, whose.job if end else None, snapshot)
        decision = decision.but(pins=pins, devices=pins if snapshot.memory else process.devices)
    if end is None:
        return _while_its_owner_runs(decision, snapshot)
    if end.kind == owner.JOB and not _is_in_scope(decision, snapshot):
        return _without_a_gpu(decision)
    since = _start_of_grace(decision, end, snapshot)
    return decision.but(action=END, ended=end.kind, reason=owner.REASONS[end.kind], since=since)


def _is_in_scope(decision: Decision, snapshot: Snapshot) -> bool:
    """Returns whether it goes with its job.

    Under Scope=gpu, a job's end takes only holders, what supervises them, and what follows from those.
    """
    if decision.settings.scope == "all" or decision.devices or decision.pins:
        return True
    return owner.was_or_follows_a_leftover(decision.process, snapshot)


def _start_of_grace(decision: Decision, end: owner.End, snapshot: Snapshot) -> float:
    """Returns when its grace began, which is at its owner's end.

    One that was its step's leftover gets no second grace when the job ends.
    """
    seen = snapshot.note(decision.process, SEEN)
    if end.at is None:
        return seen.time if seen else snapshot.occasion.time
    if seen is None or (decision.step and owner.is_kept_for_job(decision.step, snapshot)):
        return end.at
    return min(end.at, seen.time)


def _while_its_owner_runs(decision: Decision, snapshot: Snapshot) -> Decision:
    """Returns a decision that spares the process, and says why."""
    if decision.step:
        return _while_its_job_runs(decision, decision.step, snapshot)
    if decision.evidence == DESCENT:
        return decision.but(reason="step-live")
    if decision.evidence == ENVIRONMENT:
        decision = decision.but(is_in_a_running_step=bool(decision.process.cgroup))
        return decision.but(reason="dead-rank-worker" if is_a_running_steps_worker(decision) else "job-not-over")
    if decision.owner.kind == owner.ADOPTING_JOBS:
        return decision.but(reason="adopted")
    return decision.but(action=REPORT, reason="unowned") if decision.process.devices else _without_a_gpu(decision)


def _while_its_job_runs(decision: Decision, step: Step, snapshot: Snapshot) -> Decision:
    process = decision.process
    if step.id in snapshot.live:
        decision = decision.but(is_in_a_running_step=decision.evidence == MARK)
        if decision.is_in_a_running_step and process.devices and unmarked.is_orphan(process, snapshot):
            return decision.but(reason="dead-rank-worker" if decision.is_dead_ranks_worker else "orphan")
        return decision.but(reason="step-live")
    if owner.is_kept_for_job(step, snapshot):
        return decision.but(reason="kept-for-job")
    if snapshot.occasion.needs_the_controller:
        return decision.but(reason="job-not-over")
    return decision.but(reason="kept-for-job") if process.devices else _without_a_gpu(decision)


def _without_a_gpu(decision: Decision) -> Decision:
    if decision.process.unseen:  # It may hold one.
        return decision.but(action=CANNOT_SEE, reason="unreadable")
    return decision.but(reason="no-gpu", is_out_of_scope=True)


def _add_supervisors(decisions: dict[int, Decision], snapshot: Snapshot) -> None:
    """What is above a leftover holder, and has the same owner, would respawn it. So it goes too."""
    for holder in [each for each in decisions.values() if each.action == END and each.process.devices]:
        for above in snapshot.ancestors(holder.process):
            other = decisions.get(above.pid)
            if other is None or not _goes_with(other, holder):
                break
            if other.action != END:
                other = other.but(action=END, ended=holder.ended, reason=holder.reason, is_out_of_scope=False)
                other = other.but(since=holder.since, owner=holder.owner)
            decisions[above.pid] = other.but(
                devices=other.devices | holder.devices,
                pins=other.pins | holder.pins,
                asked_for=other.asked_for or holder.asked_for,
            )


def _goes_with(above: Decision, holder: Decision) -> bool:
    if (above.owner_id, above.evidence) != (holder.owner_id, holder.evidence):
        return False
    if above.action == END:
        return True
    return bool(holder.ended) and holder.evidence in (MARK, ENVIRONMENT) and above.owner.runs == holder.owner.runs


def _if_dead_rank(decision: Decision, snapshot: Snapshot) -> Decision:
    """Returns the decision, or one that ends a dead rank's worker under ReapAt=rank.

    In a running step nobody knows how a rank ended, so its workers go only if they are dead ends.
    """
    if not (_is_or_was_a_worker(decision, snapshot) and counts_dead_ranks(decision, snapshot)):
        return decision
    seen = snapshot.note(decision.process, SEEN)
    if seen is None and decision.dead_end_at > snapshot.now:
        return decision
    return decision.but(action=END, reason="dead-rank", since=seen.time if seen else snapshot.now)


def _is_or_was_a_worker(decision: Decision, snapshot: Snapshot) -> bool:
    """Returns whether it is a dead rank's worker.

    One that is exiting after its SIGTERM shows no fds, while the driver frees its GPU.
    """
    process = decision.process
    if decision.is_in_a_running_step and decision.action != END and process.forked and process.exiting:
        return snapshot.note(process, TERM) is not None
    return is_a_running_steps_worker(decision)


def is_a_running_steps_worker(decision: Decision) -> bool:
    """Returns whether it is a dead rank's worker that is spared only because its step runs on."""
    is_spared = decision.action == SPARE and decision.evidence != EXEMPT and not decision.use
    return is_spared and decision.is_in_a_running_step and decision.is_dead_ranks_worker


def counts_dead_ranks(decision: Decision, snapshot: Snapshot) -> bool:
    """Returns whether the workers of a dead rank would be leftovers here. An audit shows ReapAt=rank's gain."""
    if not snapshot.occasion.takes_dead_ranks:
        return False
    steps = [decision.step] if decision.step else snapshot.live_steps(decision.job)
    if any(step.reap_at == "job" for step in steps):
        return False
    return owner.reap_at(steps, decision.settings) in ("rank", "parent") or decision.settings.mode == "audit"


def _with_how_it_was_left(leftover: Decision, snapshot: Snapshot) -> Decision:
    """Returns the decision with how its owner ended and, if it shows no GPU now, with those that it was seen to pin.

    One that is exiting shows no fds while its GPU is not yet free, and a supervisor may be between two workers.
    """
    if not leftover.process.devices:
        notes = filter(None, (snapshot.note(leftover.process, kind) for kind in (SEEN, TERM)))
        pinned = frozenset[str]().union(*(note.devices for note in notes))
        leftover = leftover.but(devices=leftover.devices | pinned, pins=leftover.pins | pinned)
    return stop_request.with_how_its_owner_ended(leftover, snapshot)


def _spare_what_is_in_use(
    decisions: dict[int, Decision], running: dict[int, Running], snapshot: Snapshot
) -> dict[int, Decision]:
    """Returns the decisions with what is in use spared, but for the holders on a GPU that another user has now."""
    uses = in_use.find(decisions, running, snapshot)
    if claims := claim.find(decisions, uses, running, snapshot):
        for pid, job in claims.items():
            since = max(decisions[pid].since, job.began)
            decisions[pid] = decisions[pid].but(lost_use=uses[pid], claimed_by=job.job, since=since)
        uses = in_use.find({pid: each for pid, each in decisions.items() if pid not in claims}, running, snapshot)
    for pid, use in uses.items():
        decisions[pid] = decisions[pid].but(
            action=SPARE, use=use, reason=use.reason, jobs=(use.job,) if use.job else ()
        )
    return {pid: _with_new_grace(each, snapshot) for pid, each in decisions.items()}


def _with_new_grace(decision: Decision, snapshot: Snapshot) -> Decision:
    """Returns the decision, with the start of its grace.

    The grace of a leftover that was in use begins when it no longer is.
    """
    if decision.action != END or not snapshot.note(decision.process, IN_USE):
        return decision
    freed = snapshot.note(decision.process, NO_LONGER_IN_USE)
    return decision.but(since=max(decision.since, freed.time if freed else snapshot.now))
