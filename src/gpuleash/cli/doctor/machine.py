"""What the node lets the plugin and the hooks do."""

from __future__ import annotations

import glob
import importlib.util
import os
import re
import resource
from pathlib import Path

from gpuleash import settings
from gpuleash.cli.doctor import Findings, decoy, error, ok, warning
from gpuleash.cli.doctor.node_setup import NodeSetup
from gpuleash.node import nvml as library
from gpuleash.node import proc, slurmconf
from gpuleash.node.slurm import Controller, ControllerError

NVML_SECONDS = 10.0
DEVICES = ("/dev/nvidia*", "/dev/kfd", "/dev/dxg")
LIMITS = ("/etc/security/limits.conf", "/etc/security/limits.d/*.conf")
BITS = {"DAC_OVERRIDE": 1, "KILL": 5, "SETGID": 6, "SETUID": 7, "SYS_PTRACE": 19, "SYS_RESOURCE": 24}
UNTRACKED = "so steps cannot be tracked: gpuleash tracks them by that limit"
GRANT = "grant it in slurmd's unit (CapabilityBoundingSet=) or to its container (--cap-add {})"


def limits(setup: NodeSetup) -> Findings:
    """The mark is the soft limit on file locks."""
    findings = []
    for path in (path for pattern in LIMITS for path in sorted(glob.glob(pattern))):
        with open(path, errors="replace") as file:
            for number, line in enumerate(file, 1):
                if line.partition("#")[0].lower().split()[2:3] == ["locks"]:
                    effect = "gpuleash tracks a step's processes by that limit, and su, sudo or UsePAM would reset it"
                    fix = "remove the line. Linux does not enforce that limit"
                    findings.append(warning(f"{path}, line {number} sets `locks`. {effect}", fix))
    hard = re.search(rb"Max file locks +\S+ +(\d+)", proc.read(f"/proc/{setup.slurmd}/limits") or b"")
    if setup.slurmd and hard and "SYS_RESOURCE" in _lacking(setup.slurmd):
        message = f"slurmd has a hard limit of {int(hard[1])} file locks and cannot raise it, {UNTRACKED}"
        findings.append(error(message, "start slurmd with LimitLOCKS=infinity, or `ulimit -Hx unlimited`"))
    if not _kernel_keeps_mark():
        message = f"the limit on file locks cannot be set or read back here, as under gVisor, {UNTRACKED}"
        findings.append(error(message, "run slurmd on the host's kernel, and let it call setrlimit"))
    yield from findings or [ok("nothing else sets the limit on file locks, by which gpuleash tracks steps")]


def _kernel_keeps_mark() -> bool:
    """Tried on this process, which ends with its check."""
    try:
        hard = resource.getrlimit(decoy.RLIMIT_LOCKS)[1]
        wanted = 1 << 62 if hard == resource.RLIM_INFINITY else hard // 2
        resource.setrlimit(decoy.RLIMIT_LOCKS, (wanted, hard))
    except (OSError, ValueError):
        return False
    return proc.mark_of(os.getpid()) == wanted


def known_devices(chosen: settings.Settings) -> list[str]:
    paths = {path for pattern in (*DEVICES, *chosen.devices) for path in glob.glob(pattern)}
    return sorted(path for path in paths if Path(path).is_char_device())


def devices(setup: NodeSetup) -> Findings:
    if not (chosen := setup.settings):
        return
    if found := known_devices(chosen):
        more = f" and {len(found) - 3} more" if len(found) > 3 else ""
        yield ok(f"GPU devices: {', '.join(found[:3])}{more}")
    else:
        yield warning(
            f"no device is named {', '.join((*DEVICES, *chosen.devices))}, so no process counts as holding a GPU",
            "load the driver, pass the devices into the container, "
            f"or name them with Devices= in {setup.settings_path}",
        )
    if chosen.scope == "gpu" and (unknown := _unknown_gpu_files(setup, found)):
        yield warning(
            f"gres.conf lists {unknown[0]} as a GPU, and gpuleash does not know that file. "
            "A process that holds only such files outlives its job",
            f"name them with Devices= in {setup.settings_path}, or set Scope=all there",
        )


def _unknown_gpu_files(setup: NodeSetup, known: list[str]) -> list[str]:
    """One GPU of MultipleFiles, such as a MIG instance, is known by any of its files."""
    lines = slurmconf.gpu_lines(slurmconf.gres_lines(setup.conf, setup.node)) if setup.conf else []
    gpus = [[file] for line in lines for file in slurmconf.expand(line.get("file", ""))]
    gpus += [slurmconf.expand(line["multiplefiles"]) for line in lines if line.get("multiplefiles")]
    real = set(map(os.path.realpath, known))
    return [files[0] for files in gpus if real.isdisjoint(map(os.path.realpath, files))]


def capabilities(setup: NodeSetup) -> Findings:
    """The hooks get slurmd's. `health` and `reap` get those of whoever runs them."""
    subjects = {"slurmd": setup.slurmd, "root here": os.getpid() if os.geteuid() == 0 else None}
    lacking = {who: _lacking(pid) - {"SYS_RESOURCE"} for who, pid in subjects.items() if pid}
    if not setup.slurmd:
        yield warning("no slurmd was seen on this node, so its rights are unchecked", "start slurmd, and use sudo")
    for name in BITS:
        if not (who := " and ".join(who for who, names in lacking.items() if name in names)):
            continue
        missing, fix = f"CAP_{name} is missing for {who}", GRANT.format(name)
        if name == "KILL":
            yield error(f"{missing}, so users' processes cannot be ended", fix)
        elif name == "SYS_PTRACE":
            yield warning(f"{missing}, so some processes cannot be read, and are reported as 'cannot see'", fix)
        else:
            yield warning(f"{missing}, so users' processes may be unreadable", fix)
    if setup.slurmd and not any(lacking.values()):
        yield ok("slurmd may read and signal every process")


def _lacking(pid: int) -> set[str]:
    found = re.search(rb"\nCapEff:\t(\w+)", proc.read(f"/proc/{pid}/status", whole=True) or b"")
    return {name for name, bit in BITS.items() if found and not int(found[1], 16) >> bit & 1}


def nvml(setup: NodeSetup) -> Findings:
    fix = "see what nvidia-smi says. Leftovers are ended all the same"
    try:
        gpus = library.read_once(NVML_SECONDS)
    except library.Unavailable as failure:
        if failure.is_absent:
            yield ok(f"{failure}. Leftovers are still found and ended, with no figures for GPU memory")
        else:
            yield warning(f"GPU memory is unknown: {failure}", fix)
        return
    for gpu in gpus:
        if gpu.problem:
            yield warning(f"NVML cannot read GPU {gpu.smi_index}: {gpu.problem}", fix)
    yield ok(f"NVML answers. GPUs that it reads: {sum(not gpu.problem for gpu in gpus)}")


def pyslurm(setup: NodeSetup) -> Findings:
    if not importlib.util.find_spec("pyslurm"):
        yield ok("pyslurm is not installed, so squeue and scontrol stand in")
        return
    if not setup.conf:
        return
    controller = Controller(setup.conf)
    try:
        controller.jobs({1})
    except ControllerError:
        yield warning("pyslurm could not be tried, as the controller does not answer", "check `scontrol ping`")
        return
    if controller.pyslurm_failure:
        yield warning(
            f"pyslurm does not work, so squeue and scontrol stand in: {controller.pyslurm_failure}",
            f"install the pyslurm that matches Slurm {setup.slurm_release}, or remove it",
        )
    else:
        yield ok("pyslurm reaches the controller")
