"""What running work has in use. One daemon may serve several jobs or steps, and has the mark of the first.

There are three grounds, each about a running job or step of the leftover's own user:

1. That work is connected to it, or to a process above it.
2. Its environment names that job.
3. A daemon started it after that work began, and it may be on that work's GPU.

To have another job is no ground, or job arrays would keep every leak. claim.py says when a use is over all the same.
"""

from __future__ import annotations

from gpuleash.kill import clients, family, orphans, owner
from gpuleash.model import (
    END,
    NEVER,
    TICKS_PER_SECOND,
    Decision,
    Frozen,
    Process,
    Running,
    Snapshot,
    Step,
    Use,
    gpu_numbers,
)
from gpuleash.scan import gpus

FIRST_PANE_SECONDS = 2.0  # tmux opens a server's first pane as it starts, for whoever started the server.


class Work(Frozen):
    """A running job, or a running step of the leftover's own job."""

    job: int
    began: float
    gpus: frozenset[int] | None  # None: unknown.


def find(decisions: dict[int, Decision], running: dict[int, Running], snapshot: Snapshot) -> dict[int, Use]:
    """Returns, by pid, why each leftover that is in use has to stay."""
    leftovers = {pid: each for pid, each in decisions.items() if each.action == END and _can_be_spared(each, snapshot)}
    if not leftovers:
        return {}
    # What stays because it holds no GPU may need a leftover: a proxy needs its engine, and a pane its tmux server.
    left = leftovers | {pid: each for pid, each in decisions.items() if each.is_out_of_scope and each.job}
    connections = clients.Clients(left, running, snapshot)
    uses = _with_grounds_of_their_own(left, connections, running, snapshot)
    uses = _with_what_is_above(_with_what_they_run_or_call(uses, left, connections), left, snapshot)
    return {pid: uses[pid] for pid in uses.keys() & leftovers.keys()}


def _with_grounds_of_their_own(
    left: dict[int, Decision], connections: clients.Clients, running: dict[int, Running], snapshot: Snapshot
) -> dict[int, Use]:
    one_of_each_owner = {each.owner_id: each for each in left.values()}
    other_work = {owner_id: _other_work(each, running, snapshot) for owner_id, each in one_of_each_owner.items()}
    able = (each for each in left.values() if each.dead_end_at == NEVER)
    uses = ((each, _works_for(each, other_work[each.owner_id], snapshot) or connections.use_of(each)) for each in able)
    return {each.process.pid: use for each, use in uses if use}


def _can_be_spared(leftover: Decision, snapshot: Snapshot) -> bool:
    """Returns False for what Slurm is killing, or `run` was told to stop, or its user has insisted on.

    Nor does a connection spare a fork that `reap --orphans` has chosen, if that only inherited it, with its GPU.
    """
    request = snapshot.occasion.request
    if leftover.asked_for:
        insists = request is None or bool(request.pids) or request.yes
        return not (insists or orphans.only_inherited_its_gpu(leftover, snapshot))
    return not leftover.missed_request


def _with_what_they_run_or_call(
    uses: dict[int, Use], left: dict[int, Decision], connections: clients.Clients
) -> dict[int, Use]:
    """Returns the uses, extended to all that those processes need.

    A server needs its workers, and the daemons that it has called, as in Ray. It does not need its other clients.
    """
    children: dict[int, list[int]] = {}
    for pid, each in left.items():
        children.setdefault(each.process.ppid, []).append(pid)
    uses, waiting = dict(uses), list(uses)
    for pid in waiting:
        needed = {*children.get(pid, ()), *connections.called_by(left[pid].process)} - uses.keys()
        uses.update(dict.fromkeys(needed, uses[pid]))
        waiting += needed
    return uses


def _with_what_is_above(uses: dict[int, Use], left: dict[int, Decision], snapshot: Snapshot) -> dict[int, Use]:
    """Returns the uses, extended upwards.

    The processes above one that is in use stay too, with those of their helpers that pin nothing.
    """
    lines = {pid: [each.pid for each in snapshot.ancestors(left[pid].process) if each.pid in left] for pid in left}
    above = {other: use for pid, use in uses.items() for other in lines[pid]}
    helpers = {pid: above[line[-1]] for pid, line in lines.items() if line and line[-1] in above and not left[pid].pins}
    return helpers | above | uses


def _other_work(leftover: Decision, running: dict[int, Running], snapshot: Snapshot) -> list[Work]:
    """Returns the user's other jobs, and the steps that were running beside the leftover's own when that ended."""
    jobs = [job for job in running.values() if job.uid == leftover.process.uid and job.job != leftover.job]
    found = [Work(job=job.job, began=job.began, gpus=gpus.given_to_job(job.job, snapshot)) for job in jobs]
    if leftover.step and leftover.ended != owner.JOB:
        found += _steps_beside(leftover.step, snapshot)
    # Where Slurm hands out no GPUs, none is any job's.
    return found if snapshot.site.gres else [work.but(gpus=frozenset()) for work in found]


def _steps_beside(own: Step, snapshot: Snapshot) -> list[Work]:
    """Returns the job's steps that were running when this one ended.

    The batch script's GPUs are all the job's, so they set nothing apart from the step that has ended.
    """
    beside = [] if own.id in snapshot.live else snapshot.live_steps(own.job)
    return [
        Work(
            job=step.job, began=step.born, gpus=frozenset() if step.is_whole_job else gpus.given_to_step(step, snapshot)
        )
        for step in beside
        if step.born < (own.ended or NEVER)
    ]


def _works_for(leftover: Decision, other_work: list[Work], snapshot: Snapshot) -> Use | None:
    """Returns the second or the third ground, if either holds."""
    if leftover.asked_for or not other_work:  # Both are inference, and a user who asks knows better.
        return None
    if any(work.job == leftover.process.job != leftover.job for work in other_work):
        return Use(reason="runs-for-job", job=leftover.process.job)
    daemon = _daemon_that_started(leftover, snapshot)
    uses = (_may_be_on_its_gpu(leftover, daemon, work, snapshot) for work in other_work if daemon)
    return next(filter(None, uses), None)


def _may_be_on_its_gpu(leftover: Decision, daemon: Process, work: Work, snapshot: Snapshot) -> Use | None:
    process, pinned = leftover.process, frozenset(gpu_numbers(leftover.pins))
    if process.started < work.began - 1 / TICKS_PER_SECOND:
        return None
    if pinned and (work.gpus is None or pinned & work.gpus):
        return Use(reason="on-jobs-gpu", job=work.job)
    # A pane has its server's environment, and so its server's GPUs, whoever opened it.
    if daemon.is_multiplexer and not _came_with_its_server(process, daemon, work, snapshot):
        return Use(reason="shared-terminal", job=work.job)
    return None


def _daemon_that_started(leftover: Decision, snapshot: Snapshot) -> Process | None:
    """Returns the nearest daemon above it. Only the top holder below a daemon is judged: the rest follow that one."""
    if leftover.devices and not leftover.process.devices:
        return None
    for above in snapshot.ancestors(leftover.process):
        if above.uid == leftover.process.uid and _is_a_daemon(above, snapshot):
            return above
        if above.devices:
            break
    return None


def _is_a_daemon(process: Process, snapshot: Snapshot) -> bool:
    """Returns whether it listens, or may, and pins no GPU. Every rank listens too."""
    if not (process.is_multiplexer or process.unseen or family.listens(process, snapshot)):
        return False
    # Where NVML cannot say what it pins, one that has only asked NVML, as Ray does, has no nvidia-uvm open.
    may_have_a_context = "nvidia-uvm" in process.devices and bool(gpus.pinned_by(process, snapshot))
    return not (may_have_a_context or gpus.is_listed(process, snapshot))


def _came_with_its_server(process: Process, server: Process, work: Work, snapshot: Snapshot) -> bool:
    """Returns whether it is in the server's first pane and began at once, so that the work cannot have asked for it."""
    if not work.began < server.started <= process.started < server.started + FIRST_PANE_SECONDS:
        return False
    panes = (each for each in snapshot.tree.values() if each.ppid == server.pid)
    first = min(panes, key=lambda pane: (pane.started, pane.pid))
    return any(each.pid == first.pid for each in snapshot.with_ancestors(process))
