"""Finding out which device a job gets by each of Slurm's GPU indexes. gpu_order.py keeps the answer.

Slurm holds a job to the files of gres.conf only through a device cgroup, or by naming UUIDs, as it does for MIG.
Otherwise the job gets the bare index as CUDA_VISIBLE_DEVICES, and CUDA counts the GPUs in the order of the PCI bus.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpuleash.node import deadline, programs, slurmconf, trust
from gpuleash.node.nvml import Gpu

DEV = "/dev"
DRIVER_GPUS = "/proc/driver/nvidia/gpus"
DRIVER_SECONDS = 2.0
SLURMD_SECONDS = 5.0  # Under AutoDetect=nvml it loads NVML.
CAN_DISABLE_CGROUPS = (24, 5)  # No earlier release clears a cgroup's limits.
GPU_FILE = re.compile(r"/dev/nvidia(\d+)")


class Answer(NamedTuple):
    minors: tuple[int, ...] | None
    lasts: bool  # Asking again would give the same, until the node changes.


NO_ANSWER = Answer(None, lasts=False)


class SlurmsGpus(NamedTuple):
    """The GPUs as slurmd counts them."""

    minors: tuple[int, ...] | None  # None if some are not NVIDIA's.
    by_uuid: bool = False


def discover(conf: str, node: str, ask_nvml: Callable[[], list[Gpu] | None]) -> Answer:
    """The minor for each index. Raises OSError if Slurm's files cannot be read."""
    present = {int(match[1]) for name in os.listdir(DEV) if (match := GPU_FILE.fullmatch(f"/dev/{name}"))}
    if not present:
        return NO_ANSWER
    gres = slurmconf.gres_lines(conf, node)
    enforced = slurmconf.constrains_devices(conf)
    if enforced and slurmconf.autodetects(gres) and not _may_open_all(present):
        return NO_ANSWER  # In a job's device cgroup, slurmd would detect only that job's GPUs.

    plain = None if enforced else slurmconf.gpu_minors(gres)
    slurms = SlurmsGpus(plain) if plain else ask_slurmd(conf, node)
    if slurms is None:  # Only slurmd can say whether it heeds Flags=env_uuid: it takes 26.05 and AutoDetect.
        may_be_by_uuid = any("env_uuid" in line.get("flags", "").lower() for line in gres)
        return NO_ANSWER if enforced or may_be_by_uuid else _without_slurmd(present, ask_nvml())
    if enforced or slurms.by_uuid or slurms.minors is None:
        return Answer(slurms.minors, lasts=True)

    gpus = _ask_driver() or ask_nvml()
    if gpus == [] and not os.path.isdir(DRIVER_GPUS):  # There is no driver, as on a test cluster, or none yet.
        return Answer(slurms.minors, lasts=False)
    if not gpus:
        return NO_ANSWER
    counted = _as_cuda_counts(gpus, present)
    return counted._replace(minors=counted.minors and counted.minors[: len(slurms.minors)])


def _may_open_all(present: set[int]) -> bool:
    """access() asks the device cgroup too, and does not wake the GPU as open() would."""
    return all(os.access(f"{DEV}/nvidia{minor}", os.R_OK) for minor in present)


def _without_slurmd(present: set[int], gpus: list[Gpu] | None) -> Answer:
    """NVML alone can tell that the GPUs are whole."""
    if not gpus or any(gpu.mig or gpu.problem for gpu in gpus):
        return NO_ANSWER
    return _as_cuda_counts(gpus, present)


def _as_cuda_counts(gpus: list[Gpu], present: set[int]) -> Answer:
    """`gpus` are in the order of the bus. In a pod, they include those of other pods."""
    if any(gpu.minor is None or not gpu.name for gpu in gpus):
        return NO_ANSWER
    usable = [gpu for gpu in gpus if gpu.minor in present]
    if len({gpu.name for gpu in usable}) != 1:
        return Answer(None, lasts=True)  # CUDA puts the fastest model first, unless the job sets CUDA_DEVICE_ORDER.
    return Answer(tuple(gpu.minor for gpu in usable if gpu.minor is not None), lasts=True)


def _ask_driver() -> list[Gpu] | None:
    """The GPUs in the order of the bus, or None if the driver does not say. A read takes its lock, and can block."""
    texts: list[str] = []

    def read_all() -> None:
        for address in sorted(os.listdir(DRIVER_GPUS), key=lambda name: (len(name), name)):  # 0000:0f:00.0
            with open(f"{DRIVER_GPUS}/{address}/information", errors="replace") as file:
                texts.append(file.read())

    try:
        if not deadline.finishes(read_all, DRIVER_SECONDS):
            return None
    except OSError:
        return None
    gpus = []
    for text in texts:
        fields = {key: value.strip() for key, _, value in (line.partition(":") for line in text.splitlines())}
        minor, model = fields.get("Device Minor", ""), fields.get("Model", "Unknown")
        if fields.get("GPU Excluded") == "Yes":
            continue
        if not minor.isdecimal() or model == "Unknown":  # Some drivers say so of a GPU that nobody has open.
            return None
        gpus.append(Gpu(int(minor), name=model))
    return gpus


def ask_slurmd(conf: str, node: str) -> SlurmsGpus | None:
    """What `slurmd -G` lists, or None if it gives no answer."""
    if not (slurmd := _find_slurmd()):
        return None
    try:
        with _harmless(conf, slurmd) as own:
            # It prints to stderr, and without -v only what SlurmdDebug lets through.
            command = ["sh", "-c", 'exec "$0" "$@" 2>&1', slurmd, "-G", "-v", "-f", own, *["-N", node] * bool(node)]
            return parse_listing(programs.run(command, SLURMD_SECONDS, {**os.environ, "SLURM_CONF": own}))
    except (programs.ProgramError, OSError):
        return None


@contextlib.contextmanager
def _harmless(conf: str, slurmd: str) -> Iterator[str]:
    """Gives a slurm.conf with which `slurmd -G` leaves cgroups alone.

    Newer releases set up cgroups even to list GPUs. They clear the CPU and memory limits of the cgroup that they are
    run from, which for a hook is slurmd's own. So they get links to Slurm's files, and a cgroup.conf of their own.
    """
    release = re.search(r"(\d+)\.(\d+)", programs.run([slurmd, "-V"], SLURMD_SECONDS))
    if release and tuple(map(int, release.groups())) < CAN_DISABLE_CGROUPS:
        yield conf
        return
    import tempfile

    real, name = os.path.split(os.path.abspath(conf))
    with tempfile.TemporaryDirectory(prefix="gpuleash-") as copy:
        for entry in set(os.listdir(real)) - {"cgroup.conf"}:
            os.symlink(f"{real}/{entry}", f"{copy}/{entry}")
        with open(f"{copy}/cgroup.conf", "x") as file:
            file.write("CgroupPlugin=disabled\n")
        yield f"{copy}/{name}"


def _find_slurmd() -> str | None:
    """Of a Slurm under a prefix of its own, only bin is on the hooks' PATH."""
    if squeue := programs.find("squeue"):
        beside = os.path.normpath(f"{os.path.realpath(squeue)}/../../sbin/slurmd")
        if os.access(beside, os.X_OK) and not trust.weak_point(beside):
            return beside
    return programs.find("slurmd")


def parse_listing(text: str) -> SlurmsGpus | None:
    """`slurmd: Gres Name=gpu Type=a100 Count=2 Index=0 ID=7696487 File=/dev/nvidia[0-1] Links=(null) Flags=HAS_FILE`

    The indexes follow the order of the lines. `Index=` is only the number that the file's name ends with.
    A MIG instance is one line, with its parent's file and two under /dev/nvidia-caps.
    """
    lines = re.findall(r"\bGres Name=gpu .*?\bCount=(\d+) .*?\bFile=(\S+)(.*)", text)
    if not lines:
        return None
    minors: list[int] = []
    for count, files, _ in lines:
        named = [int(match[1]) for file in slurmconf.expand(files) if (match := GPU_FILE.fullmatch(file))]
        if len(named) != int(count):
            return SlurmsGpus(None)
        minors += named
    by_uuid = any("/nvidia-caps/" in files or re.search(r"Flags=\S*UUID", rest) for _, files, rest in lines)
    return SlurmsGpus(tuple(minors), by_uuid)
