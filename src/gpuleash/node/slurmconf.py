"""Reading Slurm's own files."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpuleash.model import Site

# The second is where a configless slurmd keeps its copy.
PLACES = ("/etc/slurm", "/run/slurm/conf", "/etc/slurm-llnl", "/usr/local/etc")
MOST_INCLUDE_DEPTH = 10
PAIR = re.compile(r'(\w+)\s*[-+*/]?=\s*("[^"]*"|\S*)')


class Line(NamedTuple):
    path: str
    number: int
    text: str

    @property
    def pairs(self) -> dict[str, str]:
        """Its settings, with the keys in lower case."""
        return {key.lower(): value.strip('"') for key, value in PAIR.findall(self.text)}


def locate(recorded: str = "") -> str | None:
    """The path of slurm.conf. `recorded` is the one that slurmd gave a hook."""
    candidates = [os.environ.get("SLURM_CONF"), recorded, *(f"{place}/slurm.conf" for place in PLACES)]
    return next((path for path in candidates if path and os.path.isfile(path)), None)


def lines(path: str, cluster: str = "", depth: int = 0) -> Iterator[Line]:
    """The lines of slurm.conf, gres.conf or plugstack.conf, with each Include replaced by what it names."""
    with open(path, errors="surrogateescape") as file:
        physical = file.read().split("\n")
    text = ""
    for number, raw in enumerate(physical, 1):
        text += re.sub(r"(?<!\\)#.*", "", raw).strip()
        if text.endswith("\\"):
            text = text[:-1] + " "
            continue
        line, text = Line(path, number, text), ""
        cluster = line.pairs.get("clustername", cluster).lower()
        if included := re.match(r"include\s+(\S+)", line.text, re.IGNORECASE):
            pattern = os.path.join(os.path.dirname(path), included[1].strip('"').replace("%c", cluster))
            for other in sorted(glob.glob(pattern)) if depth < MOST_INCLUDE_DEPTH else ():
                for line in () if os.path.isdir(other) else lines(other, cluster, depth + 1):
                    cluster = line.pairs.get("clustername", cluster).lower()
                    yield line
        elif line.text:
            yield line


def read(path: str) -> dict[str, list[str]]:
    """Every value of each key, in order. Keys are in lower case."""
    values: dict[str, list[str]] = {}
    for line in lines(path):
        for key, value in line.pairs.items():
            values.setdefault(key, []).append(value)
    return values


def kill_wait(path: str | None) -> float:
    """The seconds from Slurm's SIGTERM to its SIGKILL, or its default of 30 where the file does not say."""
    return site(path, "").kill_wait


def expand(names: str) -> list[str]:
    """`gpu[08-10,12],login` gives gpu08, gpu09, gpu10, gpu12 and login."""
    expanded = []
    for name in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", names):
        if not (ranged := re.fullmatch(r"(.*?)\[([\d,-]+)\](.*)", name)):
            expanded.append(name)
            continue
        for span in ranged[2].split(","):
            first, _, last = span.partition("-")
            for number in range(int(first), int(last or first) + 1):
                expanded += expand(f"{ranged[1]}{number:0{len(first)}}{ranged[3]}")
    return expanded


def gpu_minors(path: str | None, node: str) -> list[int] | None:
    """For each of Slurm's GPU indexes, the N of its /dev/nvidiaN. None where gres.conf does not settle that."""
    if path is None:
        return None
    files = []
    try:
        for line in lines(os.path.join(os.path.dirname(path), "gres.conf")):
            pairs = line.pairs
            if node not in expand(pairs.get("nodename", node)):
                continue
            if pairs.get("autodetect", "off").lower() != "off" or "multiplefiles" in pairs:
                return None
            if pairs.get("name", "").lower() == "gpu":
                files += expand(pairs.get("file", ""))
        minors = [int(file.removeprefix("/dev/nvidia")) for file in files]
    except (OSError, ValueError):
        return None
    # Slurm's releases differ on whether they sort the files.
    return minors if minors and minors == sorted(minors) else None


def site(path: str | None, node: str) -> Site:
    """What cannot be read stays at Slurm's default."""
    values: dict[str, list[str]] = {}
    with contextlib.suppress(OSError):
        values = read(path) if path else {}

    def last(key: str) -> str:
        return values.get(key, [""])[-1].lower()

    def seconds(key: str, default: float) -> float:
        return float(last(key)) if last(key).isdecimal() and int(last(key)) < 1 << 16 else default  # Slurm's 16 bits.

    minors = gpu_minors(path, node)
    return Site(
        conf=path, cluster=last("clustername") or None, kill_wait=seconds("killwait", Site.kill_wait),
        gres="gpu" in last("grestypes").split(","), minors=tuple(minors) if minors else None,
        cgroup=bool(values) and last("proctracktype") in ("", "proctrack/cgroup"),  # It is Slurm's default.
        serial="serial" in last("prologflags"),
        srun_patience=seconds("messagetimeout", 10) + seconds("batchstarttimeout", 10),
    )  # fmt: skip
