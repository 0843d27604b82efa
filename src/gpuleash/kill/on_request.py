"""What `gpuleash reap --orphans` means. Only here can a process whose owner still runs be ended for being an orphan."""

from __future__ import annotations

from collections.abc import Collection
from itertools import takewhile

from gpuleash.kill import unmarked
from gpuleash.model import (
    END,
    IN_USE_REASONS,
    NEVER,
    SEEN,
    Decision,
    Process,
    Request,
    Snapshot,
    gpu_numbers,
)
from gpuleash.scan import gpus


def choose(request: Request, decisions: list[Decision], snapshot: Snapshot) -> list[list[Decision]]:
    """The trees of processes that the request means. They are chosen once, so that the user can be asked first."""
    own = {each.process.pid: each for each in decisions if request.uid in (0, each.process.uid)}
    if request.pids:
        trees = [_tree_named(pid, own, request, snapshot) for pid in request.pids & own.keys()]
    else:
        trees = [tree for tree in orphaned_holders(own, snapshot) if _is_meant(tree, request, snapshot)]
    if request.gpu is not None:
        trees = _on_gpu(trees, request.gpu, snapshot)
    return [tree + _supervisors_of(tree, own, snapshot) for tree in trees if tree]


def _supervisors_of(tree: list[Decision], own: dict[int, Decision], snapshot: Snapshot) -> list[Decision]:
    """The same owner's leftovers above it. They hold no GPU between two workers, so they have to be chosen now."""
    top = min(tree, key=lambda each: len(snapshot.ancestors(each.process)))
    above = (own[each.pid] for each in snapshot.ancestors(top.process) if each.pid in own)
    return list(takewhile(lambda each: each.action == END and each.owner_id == top.owner_id, above))


def orphaned_holders(decisions: dict[int, Decision], snapshot: Snapshot) -> list[list[Decision]]:
    """Each holder that is an orphan or a leftover, as a list of itself and the holders below it."""
    holders = [each for pid, each in decisions.items() if each.process.devices and pid not in snapshot.own]
    return trees_of(holders, {each.process.pid for each in holders if _is_orphan_or_leftover(each, snapshot)}, snapshot)


def trees_of(holders: list[Decision], tops: Collection[int], snapshot: Snapshot) -> list[list[Decision]]:
    """The holders, by the highest of the `tops` that each is at or below. That one comes first in its list."""
    trees: dict[int, list[Decision]] = {}
    for holder in sorted(holders, key=lambda each: len(snapshot.ancestors(each.process))):
        if above := [each.pid for each in snapshot.with_ancestors(holder.process) if each.pid in tops]:
            trees.setdefault(above[-1], []).append(holder)
    return list(trees.values())


def _is_orphan_or_leftover(holder: Decision, snapshot: Snapshot) -> bool:
    process = holder.process
    is_leftover = holder.action == END or holder.reason in IN_USE_REASONS or snapshot.note(process, SEEN) is not None
    return not is_in_a_task(process, snapshot) and (is_leftover or unmarked.is_orphan(process, snapshot))


def is_in_a_task(process: Process, snapshot: Snapshot) -> bool:
    return any(above.is_stepd for above in snapshot.ancestors(process))


def _is_meant(tree: list[Decision], request: Request, snapshot: Snapshot) -> bool:
    top = tree[0]
    if top.action == END:  # A plain `reap` would end it.
        return snapshot.hook.only_job in (None, top.job)
    if ends_only_dead_ends(request):
        return all(each.dead_end_at < NEVER for each in tree)
    if request.job is None:  # A mark with no record is some job's.
        return job_of(top) is None and not top.process.mark
    return request.job in (job_of(top), *top.jobs)


def ends_only_dead_ends(request: Request) -> bool:
    """Root's daemons are orphans that hold GPUs too, so root has to name a job or a pid for any more."""
    return request.uid == 0 and request.job is None and not request.pids


def job_of(decision: Decision) -> int | None:
    return decision.job or decision.process.job


def can_be_named(process: Process, snapshot: Snapshot) -> bool:
    """Whether `--pid` can mean it: it, or a process of the same user above it, has been adopted."""
    line = [each for each in snapshot.with_ancestors(process) if each.uid == process.uid]
    adopted = any(each.ppid in snapshot.adopters or unmarked.is_orphan(each, snapshot) for each in line)
    return adopted and not is_in_a_task(process, snapshot)


def _tree_named(pid: int, own: dict[int, Decision], request: Request, snapshot: Snapshot) -> list[Decision]:
    """The process and all below it, if they hold a GPU."""
    if not can_be_named(own[pid].process, snapshot) or request.job not in (None, job_of(own[pid]), *own[pid].jobs):
        return []
    tree = [each for each in own.values() if _is_at_or_below(each.process, pid, snapshot)]
    return tree if any(each.process.devices for each in tree) else []


def _is_at_or_below(process: Process, pid: int, snapshot: Snapshot) -> bool:
    return any(each.pid == pid for each in snapshot.with_ancestors(process))


def _on_gpu(trees: list[list[Decision]], gpu: int, snapshot: Snapshot) -> list[list[Decision]]:
    """A monitor has every GPU open, and NVML does not list it. It counts only if nothing else explains the memory."""
    possibly = [tree for tree in trees if any(gpu in gpu_numbers(each.pins) for each in tree)]
    if snapshot.memory is None:
        return possibly
    surely = [tree for tree in possibly if _is_listed_or_a_fork(tree, snapshot)]
    return surely or possibly


def _is_listed_or_a_fork(tree: list[Decision], snapshot: Snapshot) -> bool:
    return tree[0].process.forked or any(gpus.is_listed(each.process, snapshot) for each in tree)


def if_asked_for(decision: Decision, snapshot: Snapshot) -> Decision:
    """The decision, or one that ends the process because the request has chosen it or a process above it."""
    request, process = snapshot.hook.request, decision.process
    if request is None or not _is_chosen(process, request, snapshot):
        return decision
    if decision.action == END:
        return decision.but(asked_for=True)
    if ends_only_dead_ends(request) and decision.dead_end_at > snapshot.now and not process.exiting:
        return decision
    return decision.but(action=END, reason="user-asked", since=snapshot.hook.time, asked_for=True)


def _is_chosen(process: Process, request: Request, snapshot: Snapshot) -> bool:
    if process.key in request.chosen:
        return True
    is_new_worker = bool(process.devices) and process.started > snapshot.hook.time
    return is_new_worker and any(above.key in request.chosen for above in snapshot.ancestors(process))
