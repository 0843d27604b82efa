"""Two questions about GPUs, each with one answer: which does a process pin, and which was a job given?

A GPU is the N of /dev/nvidiaN. To have one open is not to use it: every distributed rank has them all open.
"""

from __future__ import annotations

from gpuleash.model import (
    UNKNOWN_GPUS,
    Decision,
    Process,
    Site,
    Snapshot,
    Step,
    device_set,
    gpu_numbers,
    slurm_indexes,
)


def pinned_by(process: Process, snapshot: Snapshot) -> frozenset[str]:
    """Returns the devices on which the process pins memory. Until NVML has answered, those are all that it holds."""
    if process.unseen and not process.devices and snapshot.memory:  # Its fds cannot be read, so only NVML can tell.
        return _named(snapshot.memory.listed.get(process.pid, frozenset()))
    return process.devices and _pinned_among(process.devices, process, snapshot)


def pinned_while_exiting(process: Process, job: int | None, snapshot: Snapshot) -> frozenset[str]:
    """Returns the same for a process that shows no fds any more.

    It may have held any GPU of `job`, if that is given.
    """
    given = frozenset[int]() if job is None else given_to_job(job, snapshot)
    held = snapshot.devices if given is None else _named(given)
    return _pinned_among(held, process, snapshot)


def _pinned_among(held: frozenset[str], process: Process, snapshot: Snapshot) -> frozenset[str]:
    if snapshot.memory is None:
        return held
    not_nvidias = frozenset(name for name in held if not name.startswith("nvidia"))
    opened, listed = gpu_numbers(held), where_listed(process, snapshot)
    if not (listed or opened):  # nvidiactl alone can pin memory, and does not say where.
        return held if snapshot.memory.unexplained or snapshot.memory.unread else not_nvidias
    seen = listed or snapshot.memory.unexplained.intersection(opened)
    return device_set(not_nvidias, _named(seen | snapshot.memory.unread.intersection(opened)))


def _named(gpus: frozenset[int]) -> frozenset[str]:
    return device_set(f"nvidia{gpu}" for gpu in gpus)


def where_listed(process: Process, snapshot: Snapshot) -> frozenset[int]:
    """Returns the GPUs on which NVML lists the process. It never lists a fork, which keeps the memory of its maker."""
    listed = snapshot.memory.listed if snapshot.memory else {}
    for each in snapshot.with_ancestors(process):
        if each.pid in listed and (each.devices or each.exiting):
            return listed[each.pid]
        if not each.forked:
            break
    return frozenset()


def is_listed(process: Process, snapshot: Snapshot) -> bool:
    """Returns whether NVML lists memory under the process's own pid."""
    return snapshot.memory is not None and process.pid in snapshot.memory.listed


def has_own_context(process: Process, snapshot: Snapshot) -> bool:
    """Returns whether /proc or NVML shows a CUDA context that the process made itself."""
    return process.has_context or is_listed(process, snapshot)


def given_to_job(job: int | None, snapshot: Snapshot) -> frozenset[int] | None:
    """Returns the GPUs that Slurm gave the job on this node, or None if that is not known."""
    return devices_of(indexes_of_job(job, snapshot), snapshot.site)


def indexes_of_job(job: int | None, snapshot: Snapshot) -> str | None:
    """Returns Slurm's own numbers for those, such as "0,2", or None if they are not known."""
    if job is not None and job in snapshot.job_gpus:
        return snapshot.job_gpus[job]
    steps = snapshot.records.steps_of(job)
    whole = [step.gpus for step in steps if step.is_whole_job and _is_known(step)]
    if not snapshot.site.several_types:
        whole += _by_prolog(job, snapshot)
    return ",".join(filter(None, whole)) if whole else _by_steps(job, steps, snapshot)


def _by_prolog(job: int | None, snapshot: Snapshot) -> list[str]:
    return [record.gpus for record in snapshot.records.jobs.get(job or 0, ()) if record.uid is not None]


def _by_steps(job: int | None, steps: list[Step], snapshot: Snapshot) -> str | None:
    """With no word on the whole job, what its steps and tasks were given has to do."""
    parts = [step.gpus for step in steps]
    parts += [running.gpus for running in snapshot.unrecorded if running.job == job]
    return ",".join(filter(None, parts)) if parts and not snapshot.site.several_types else None


def _is_known(step: Step) -> bool:
    return step.gpus != UNKNOWN_GPUS


def given_to_step(step: Step, snapshot: Snapshot) -> frozenset[int] | None:
    """Returns the GPUs that Slurm gave the step on this node.

    Where the step does not say, it may have all of its job's.
    """
    return devices_of(step.gpus, snapshot.site) if _is_known(step) else given_to_job(step.job, snapshot)


def given_to_caller(snapshot: Snapshot) -> frozenset[int] | None:
    """Returns the GPUs of the step or the job that the hook is about."""
    if step := snapshot.hook_step:
        return given_to_step(step, snapshot)
    given = given_to_job(snapshot.hook.job, snapshot)
    if given is None and not snapshot.site.several_types:
        return devices_of(snapshot.hook.gpus, snapshot.site)
    return given


def is_on_the_callers_gpus(leftover: Decision, snapshot: Snapshot) -> bool:
    """Where Slurm or the device does not say which GPU, any may be meant."""
    wanted, pinned = given_to_caller(snapshot), set(gpu_numbers(leftover.pins))
    if wanted is None or (wanted and not pinned) or wanted & pinned:
        return True
    # A job that uses GPUs without asking Slurm for them will use the same in its next step.
    given = given_to_job(leftover.job, snapshot)
    return leftover.job == snapshot.hook.job and given is not None and bool(pinned - given if pinned else not given)


def devices_of(indexes: str | None, site: Site) -> frozenset[int] | None:
    """Returns the GPUs that Slurm's "0,2" stands for. None if that is not known, or if Slurm hands out no GPUs."""
    if indexes is None or UNKNOWN_GPUS in indexes:
        return None
    numbers, minors = slurm_indexes(indexes), site.minors or ()
    if not numbers:
        return frozenset() if site.gres else None
    return frozenset(minors[number] for number in numbers) if max(numbers) < len(minors) else None
