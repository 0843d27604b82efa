"""How a process holds the GPU's device files. NVIDIA does not document what a forked child keeps of them."""

from __future__ import annotations

import os
from collections import Counter

from gpuleash.node import proc

PREFIX = "/dev/nvidia"


def fds(pid: int) -> list[str]:
    """Such as `/dev/nvidia0 x2 (close-on-exec)`."""
    found: Counter[tuple[str, str]] = Counter()
    for fd in os.listdir(f"/proc/{pid}/fd"):
        try:
            path = os.readlink(f"/proc/{pid}/fd/{fd}")
        except proc.GONE:
            continue
        if path.startswith(PREFIX) and (info := proc.read(f"/proc/{pid}/fdinfo/{fd}")):
            flags = int(info.partition(b"flags:")[2].split()[0], 8)
            found[path, "close-on-exec" if flags & os.O_CLOEXEC else "kept over exec"] += 1
    return _lines(found)


def mappings(pid: int) -> list[str]:
    """Such as `/dev/nvidia-uvm x1 (rd wr sh dc)`, with the VmFlags of smaps. `dc` keeps it from a forked child."""
    found: Counter[tuple[str, str]] = Counter()
    path = ""
    for line in os.fsdecode(proc.read(f"/proc/{pid}/smaps", whole=True) or b"").splitlines():
        first, *rest = line.split()
        if not first.endswith(":"):
            path = " ".join(rest[4:])
        elif first == "VmFlags:" and path.startswith(PREFIX):
            found[path, " ".join(rest)] += 1
    return _lines(found)


def _lines(found: Counter[tuple[str, str]]) -> list[str]:
    return [f"{path} x{count} ({flags})" for (path, flags), count in sorted(found.items())]
