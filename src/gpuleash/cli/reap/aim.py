"""Which GPUs `--gpu` and CUDA_VISIBLE_DEVICES mean. People count as nvidia-smi does, and the rule by /dev/nvidiaN."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from gpuleash.cli.outcome import BAD_INPUT, Refusal
from gpuleash.model import gpu_numbers
from gpuleash.node.gpu_memory import Readings
from gpuleash.node.nvml import Gpu
from gpuleash.text import printable

VARIABLE = "CUDA_VISIBLE_DEVICES"
BY_PID = "Name a process with --pid, as `gpuleash status` shows"


def gpus_meant(number: int | None, nvml: Readings) -> frozenset[int] | None:
    """Returns the N of each /dev/nvidiaN that the caller means, or None for any GPU. Raises Refusal."""
    if number is None and VARIABLE not in os.environ:
        return None
    gpus = _gpus_by_smi_number(nvml)
    allowed = visible(os.environ, gpus)
    if number is None:
        return allowed
    if not gpus and not nvml.is_absent:
        raise Refusal(f"cannot tell which device GPU {number} is: {nvml.problem or 'NVML does not answer'}. {BY_PID}")
    if (minor := next((gpu.minor for gpu in gpus if gpu.smi_index == number), None)) is None:
        there_are = ", ".join(str(gpu.smi_index) for gpu in gpus if gpu.minor is not None)
        raise Refusal(f"this node has no GPU {number}. It has {f'GPU {there_are}' if there_are else 'none'}", BAD_INPUT)
    if allowed is not None and minor not in allowed:
        own = ", ".join(str(gpu.smi_index) for gpu in gpus if gpu.minor in allowed) or "none"
        raise Refusal(
            f"GPU {number} is outside {VARIABLE}={printable(os.environ[VARIABLE])}. --gpu counts as nvidia-smi does, "
            f"where your GPUs are: {own}",
            BAD_INPUT,
        )
    return frozenset({minor})


def _gpus_by_smi_number(nvml: Readings) -> list[Gpu]:
    """Without NVML there is no nvidia-smi, and the device files' own numbers are the only ones."""
    if (reading := nvml.first() or nvml.read(5.0)) or not nvml.is_absent:
        return reading
    return [Gpu(minor, smi_index=minor) for minor in gpu_numbers(os.listdir("/dev"))]


def visible(environment: Mapping[str, str], gpus: Sequence[Gpu]) -> frozenset[int] | None:
    """Returns the GPUs that the variable names, or None if it is unset or cannot be told. A bad entry ends it."""
    if VARIABLE not in environment:
        return None
    # Left to itself, CUDA puts the fastest model first.
    counts_alike = len({gpu.name for gpu in gpus}) == 1 or environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    found = set[int]()
    for entry in map(str.strip, environment[VARIABLE].split(",")):
        if entry.startswith("MIG-") or (entry.isdecimal() and not counts_alike):
            return None
        by_number = [gpu for gpu in gpus if entry == str(gpu.smi_index)]
        by_uuid = [gpu for gpu in gpus if entry.startswith("GPU-") and gpu.uuid.startswith(entry)]
        named = by_number or by_uuid
        if len(named) != 1 or named[0].minor is None:
            break
        found.add(named[0].minor)
    return frozenset(found)
