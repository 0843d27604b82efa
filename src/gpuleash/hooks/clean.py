"""The shortcut for a clean node: whether a quick scan has found nothing to end, to count or to tell."""

from __future__ import annotations

import os

from gpuleash.kill import owner
from gpuleash.model import TRESPASS, Process, Snapshot, Step, gpu_numbers
from gpuleash.node import records


def is_clean(snapshot: Snapshot, denied: int) -> bool:
    """`denied` is how many processes could not be read at all."""
    if not snapshot.settled or denied or snapshot.records.problems:
        return False
    if snapshot.hook.unmarked and records.names("leaks"):  # Some leak is yet to be counted.
        return False
    return not any(_needs_a_sweep(process, snapshot) for process in snapshot.processes.values())


def _needs_a_sweep(process: Process, snapshot: Snapshot) -> bool:
    hook, step = snapshot.hook, snapshot.marked_step(process)
    if step and step.id in snapshot.live and hook.precedes_work:
        return _may_be_on_the_callers_gpu(process, step, snapshot)
    if process.devices or process.exiting or process.unseen or hook.after_sigkill:
        return True
    if step is None:
        return False
    if hook.closes_step and not (hook.ends and snapshot.output_of(step.job)):  # The last chance to warn its user.
        return True
    if owner.job_ended_at(owner.run_of(step), snapshot) is None:
        return False
    # Under Scope=gpu it stays, but it may yet open a GPU.
    return snapshot.settings_of(step.job, step).scope == "all" or (hook.closes_job and step.job == hook.job)


def _may_be_on_the_callers_gpu(neighbour: Process, step: Step, snapshot: Snapshot) -> bool:
    """For a process of another running job. This only says whether a sweep should look closer."""
    if not (opened := set(gpu_numbers(neighbour.devices))):
        return False
    from gpuleash.node import gpu_order

    on_node = gpu_numbers(os.listdir("/dev"))
    order = gpu_order.remembered(snapshot.hook.node) or on_node
    if opened.isdisjoint(order[index] for index in snapshot.callers_indexes if index < len(order)):
        return False
    if step.gpus and opened.issuperset(on_node):  # As every distributed rank has. `health` asks NVML about those.
        return f"{neighbour.pid}.{neighbour.start}.{TRESPASS}" in records.names("claims")
    return True
