"""What `gpuleash reap --orphans` means. It is safe to paste: what may be a healthy run has to be named."""

from __future__ import annotations

from gpuleash.kill import activity, family, orphans, unmarked
from gpuleash.kill.orphans import Tree
from gpuleash.model import END, NEVER, Decision, Process, Request, Snapshot, gpu_numbers
from gpuleash.scan import gpus

# Why an orphan has to be named. `--yes` overrules all but the first.
MAY_HAVE_A_PARENT = "PID 1 may be the parent that started it"
NOT_THE_CALLERS = "root ends only dead ends unasked"
IGNORES_SIGHUP = "it ignores SIGHUP, as a nohup run does"
IS_A_DAEMON = "it is a daemon, and what it runs may be wanted"
GPU_UNKNOWN = "nothing shows which GPU it is on"
WORKS = "it is working"


def within_reach(request: Request, decisions: list[Decision], snapshot: Snapshot) -> list[Tree]:
    """Returns the orphans that the caller can signal, on the GPUs that the request is about."""
    own = {each.process.pid: each for each in decisions if request.uid in (0, each.process.uid)}
    trees = _named(request.pids, own, snapshot) if request.pids else orphans.find(own, snapshot)
    return [tree for tree in trees if any(map(request.is_about_the_gpus_of, tree))]


def _named(pids: frozenset[int], own: dict[int, Decision], snapshot: Snapshot) -> list[Tree]:
    """Returns each of these processes with all below it, if any of them holds a GPU."""
    tops = {pid for pid in pids & own.keys() if can_be_named(own[pid].process, snapshot)}
    return [tree for tree in orphans.trees_of(tops, own, snapshot) if any(each.process.devices for each in tree)]


def can_be_named(process: Process, snapshot: Snapshot) -> bool:
    """Returns whether `--pid` can mean it: it, or a process of the same user above it, has been adopted."""
    line = [each for each in snapshot.with_ancestors(process) if each.uid == process.uid]
    is_in_a_task = any(above.is_stepd for above in snapshot.ancestors(process))
    return not is_in_a_task and any(orphans.was_adopted(each, snapshot) for each in line)


def is_meant(tree: Tree, request: Request, snapshot: Snapshot) -> bool:
    """Returns whether it is of the job that the caller names or is in. Leftovers and dead ends are, whoever's."""
    top, named_job = tree[0], snapshot.occasion.only_job
    jobs = {job_of(top), *top.jobs} - {None}
    if request.job in jobs:
        return True
    if request.pids or top.action == END or is_all_dead_ends(tree):
        return named_job is None
    if jobs or top.process.mark:  # A mark with no record is some job's.
        return False
    # setproctitle erases SLURM_JOB_ID, and then only its GPU shows whose it is.
    return request.job is None or (named_job is None and request.gpus is not None)


def job_of(decision: Decision) -> int | None:
    return decision.job or decision.process.job


def is_all_dead_ends(tree: Tree) -> bool:
    return all(each.dead_end_at < NEVER for each in tree)


def doubt_about(tree: Tree, request: Request, snapshot: Snapshot) -> str | None:
    """Returns why the orphan has to be named, or None. Whether it works is asked apart, since that takes time."""
    top = tree[0]
    if request.pids:
        return None
    if top.action != END and not unmarked.is_orphan(top.process, snapshot):
        return MAY_HAVE_A_PARENT
    if request.yes:
        return None
    if request.uid == 0 and request.job is None:
        return NOT_THE_CALLERS
    return _sign_of_a_wanted_run(tree, snapshot) or _doubt_about_its_gpu(tree, request, snapshot)


def _sign_of_a_wanted_run(tree: Tree, snapshot: Snapshot) -> str | None:
    if any(each.process.ignores_hangup for each in tree):
        return IGNORES_SIGHUP
    above_a_holder = {above.pid for each in tree if each.pins for above in snapshot.ancestors(each.process)}
    launchers = (each.process for each in tree if each.process.pid in above_a_holder)
    return IS_A_DAEMON if any(_listens_and_pins_nothing(each, snapshot) for each in launchers) else None


def _listens_and_pins_nothing(process: Process, snapshot: Snapshot) -> bool:
    return family.listens(process, snapshot) and not gpus.pinned_by(process, snapshot)


def _doubt_about_its_gpu(tree: Tree, request: Request, snapshot: Snapshot) -> str | None:
    """Returns GPU_UNKNOWN if it may be on a GPU that the caller did not mean.

    A job's own orphan is on that job's GPUs, so only `--gpu` can miss it.
    """
    if request.job and request.job == job_of(tree[0]) and not request.names_a_gpu:
        return None
    if request.gpus is None:
        return GPU_UNKNOWN if request.gpus_unknown else None
    return None if any(_is_surely_on(request.gpus, each, snapshot) for each in tree) else GPU_UNKNOWN


def _is_surely_on(wanted: frozenset[int], holder: Decision, snapshot: Snapshot) -> bool:
    """Returns whether the holder is known to be on one of those GPUs.

    Every rank and every monitor has all GPUs open. So NVML has to list it, or it can be nowhere else.
    """
    process = holder.process
    if listed := gpus.where_listed(process, snapshot):
        return not wanted.isdisjoint(listed)
    may_be_a_monitor = len(gpu_numbers(process.devices)) > 1 and not (process.forked or process.has_context)
    pinned = set(gpu_numbers(holder.pins))
    return bool(pinned) and pinned <= wanted and not may_be_a_monitor


def is_working(tree: Tree, snapshot: Snapshot) -> bool:
    """Returns whether any of it has worked since it was first seen, or a holder with a context has polled."""
    watched = [(each, activity.of(each.process, snapshot)) for each in tree if each.process.key in snapshot.activity]
    polling = (each for each, seen in watched if each.process.devices and seen.idle_since > seen.first_seen_at)
    has_worked = any(seen.has_worked for _, seen in watched)
    return has_worked or not all(orphans.only_inherited_its_gpu(each, snapshot) for each in polling)


def if_asked_for(decision: Decision, snapshot: Snapshot) -> Decision:
    """Returns the decision, or one that ends the process because the request has chosen it or a process above it."""
    request = snapshot.occasion.request
    if request is None or not _is_chosen(decision, request, snapshot):
        return decision
    if decision.action == END:
        return decision.but(asked_for=True)
    return decision.but(
        action=END, reason="user-asked", since=snapshot.occasion.time, asked_for=True, is_out_of_scope=False
    )


def _is_chosen(decision: Decision, request: Request, snapshot: Snapshot) -> bool:
    process = decision.process
    if process.key in request.chosen_if_dead_ends:
        return decision.dead_end_at <= snapshot.now or process.exiting
    is_new = bool(process.devices) and process.started > request.chosen_at
    return any(each.key in request.chosen for each in (snapshot.with_ancestors(process) if is_new else [process]))
