"""Which device each of Slurm's GPU indexes stands for. Finding out is slow, so the answer is kept under /run."""

from __future__ import annotations

import os

from gpuleash.node import proc, records

TYPE_CHECKING = False  # Importing typing would double the cost of a clean hook.
if TYPE_CHECKING:
    from collections.abc import Callable

    from gpuleash.model import Site
    from gpuleash.node.nvml import Gpu

RECORD = "gpu-order"
METHOD = "2"  # It changes with the way of finding out, so that no answer outlives an upgrade that corrects it.
DEV = "/dev"


def minors(site: Site, node: str, ask_nvml: Callable[[], list[Gpu] | None], writes: bool) -> tuple[int, ...] | None:
    """For each of Slurm's GPU indexes, the N of the /dev/nvidiaN that a job gets by it. None where that is unknown.

    `ask_nvml` gives the GPUs in NVML's order, [] if NVML is not installed, and None if it gave no answer.
    """
    from gpuleash.node import gpu_discovery, slurmconf  # Too slow to import for a clean hook.

    if site.conf is None or not site.gres:
        return None
    record = _current_record(node)
    if record and record.get("slurm_conf") == site.conf:
        return _minors_in(record)
    try:
        watched = slurmconf.files(site.conf, node)
        stamp = _stamp(watched)  # Taken first, so that a change in the meantime is not missed.
        answer = gpu_discovery.discover(site.conf, node, ask_nvml)
    except (OSError, ValueError):  # Slurm's files cannot be read, or have a range such as [1,,2].
        return None
    if writes and answer.lasts:
        _remember(answer.minors, node=node, slurm_conf=site.conf, watched="\t".join(watched), stamp=stamp)
    return answer.minors


def remembered(node: str = "") -> tuple[int, ...] | None:
    """What `minors` last found, if nothing that it rests on has changed. `node` matters where slurmds share /run."""
    record = _current_record(node)
    return _minors_in(record) if record else None


def _remember(found: tuple[int, ...] | None, **fields: str) -> None:
    try:
        records.write_fields(f"{records.ROOT}/{RECORD}", minors=",".join(map(str, found or ())), **fields)
    except OSError:  # The next sweep finds out again.
        return


def _current_record(node: str) -> dict[str, str] | None:
    try:
        record = records.read_fields(f"{records.directory()}/{RECORD}")
        is_current = node in ("", record["node"]) and record["stamp"] == _stamp(record["watched"].split("\t"))
    except (OSError, records.BadRecord, KeyError):
        return None
    return record if is_current else None


def _minors_in(record: dict[str, str]) -> tuple[int, ...] | None:
    words = record.get("minors", "").split(",")
    return tuple(map(int, words)) if all(word.isdecimal() for word in words) else None


def _stamp(watched: list[str]) -> str:
    """A text that changes with a reboot, with any of the files, and with the GPUs' device files."""
    devices = [f"{DEV}/{name}" for name in sorted(os.listdir(DEV)) if name[:6] == "nvidia" and name[6:].isdecimal()]
    return " ".join([METHOD, proc.space(), *devices, *map(_version, [*watched, *devices, f"{DEV}/nvidia-caps"])])


def _version(path: str) -> str:
    try:
        info = os.stat(path)
    except OSError:
        return "-"
    if info.st_rdev:  # A device's times change when it is used.
        return f"{info.st_ino}:{info.st_rdev}"
    return f"{info.st_ino}:{info.st_size}:{info.st_ctime_ns}"
