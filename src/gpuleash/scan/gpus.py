"""Two questions about GPUs, each with one answer: which does a process pin, and which was a job given?

A GPU is the N of /dev/nvidiaN. To have one open is not to use it: every distributed rank has them all open.
"""

from __future__ import annotations

from gpuleash.model import (
    UNKNOWN_GPUS,
    GpuMemory,
    Process,
    Site,
    Snapshot,
    Step,
    device_set,
    gpu_numbers,
    slurm_indexes,
)


def pinned_by(process: Process, snapshot: Snapshot) -> frozenset[str]:
    """Of the devices that the process holds, those on which it pins memory. With no NVML, that is all of them."""
    if snapshot.memory is None or not process.devices:
        return process.devices
    not_nvidias = frozenset(name for name in process.devices if not name.startswith("nvidia"))
    gpus = _listed(process, snapshot.memory, snapshot)
    if not gpus and not gpu_numbers(process.devices):  # nvidiactl alone can pin memory, and does not say where.
        return process.devices if snapshot.memory.unexplained else not_nvidias
    gpus = gpus or snapshot.memory.unexplained.intersection(gpu_numbers(process.devices))
    return device_set(not_nvidias, (f"nvidia{gpu}" for gpu in gpus))


def _listed(process: Process, memory: GpuMemory, snapshot: Snapshot) -> frozenset[int]:
    """The GPUs on which NVML lists the process. It never lists a fork, which keeps the memory of its maker."""
    for each in snapshot.with_ancestors(process):
        if each.devices and each.pid in memory.listed:
            return memory.listed[each.pid]
        if not each.forked:
            break
    return frozenset()


def is_listed(process: Process, snapshot: Snapshot) -> bool:
    """Whether NVML lists memory under the process's own pid."""
    return snapshot.memory is not None and process.pid in snapshot.memory.listed


def given_to_job(job: int | None, snapshot: Snapshot) -> frozenset[int] | None:
    """The GPUs that Slurm gave the job on this node, or None if that is not known."""
    if job is not None and job in snapshot.job_gpus:
        return devices_of(snapshot.job_gpus[job], snapshot.site)
    steps = snapshot.records.steps_of(job)
    whole = [step.gpus for step in steps if step.is_whole_job and _is_known(step)]
    if not snapshot.site.several_types:
        whole += _by_prolog(job, snapshot)
    if whole:
        return devices_of(",".join(filter(None, whole)), snapshot.site)
    return _by_steps(job, steps, snapshot)


def _by_prolog(job: int | None, snapshot: Snapshot) -> list[str]:
    """A record that was written while /run was full has neither a user nor GPUs."""
    return [record.gpus for record in snapshot.records.jobs.get(job or 0, ()) if record.uid is not None]


def _by_steps(job: int | None, steps: list[Step], snapshot: Snapshot) -> frozenset[int] | None:
    """With no word on the whole job, what its steps and tasks were given has to do."""
    parts = [step.gpus for step in steps if step.gpus is not None]
    parts += [running.gpus for running in snapshot.unrecorded if running.job == job]
    if not parts or snapshot.site.several_types:
        return None
    return devices_of(",".join(parts), snapshot.site)


def _is_known(step: Step) -> bool:
    return step.gpus not in (None, UNKNOWN_GPUS)


def given_to_step(step: Step, snapshot: Snapshot) -> frozenset[int] | None:
    """The GPUs that Slurm gave the step on this node. Where the step does not say, it may have all of its job's."""
    return devices_of(step.gpus, snapshot.site) if _is_known(step) else given_to_job(step.job, snapshot)


def given_to_caller(snapshot: Snapshot) -> frozenset[int] | None:
    """The GPUs of the step or the job that the hook is about."""
    if step := snapshot.hook_step:
        return given_to_step(step, snapshot)
    given = given_to_job(snapshot.hook.job, snapshot)
    if given is None and not snapshot.site.several_types:
        return devices_of(snapshot.hook.gpus, snapshot.site)
    return given


def devices_of(indexes: str | None, site: Site) -> frozenset[int] | None:
    """The GPUs that Slurm's "0,2" stands for. None if that is not known, or if Slurm hands out no GPUs."""
    if indexes is None or UNKNOWN_GPUS in indexes:
        return None
    numbers, minors = slurm_indexes(indexes), site.minors or ()
    if not numbers:
        return frozenset() if site.gres else None
    return frozenset(minors[number] for number in numbers) if max(numbers) < len(minors) else None
