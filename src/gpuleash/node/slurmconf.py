"""Reading Slurm's own files."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpuleash.model import NEVER, Site

# The second is where a configless slurmd keeps its copy.
PLACES = ("/etc/slurm", "/run/slurm/conf", "/etc/slurm-llnl", "/usr/local/etc")
MOST_INCLUDE_DEPTH = 10
UNLIMITED = 65534  # And above. Slurm keeps its times in 16 bits.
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


def _beside(conf: str, name: str) -> list[Line]:
    """The lines of gres.conf or cgroup.conf, which Slurm can do without."""
    try:
        return list(lines(os.path.join(os.path.dirname(conf), name)))
    except FileNotFoundError:
        return []


def files(conf: str, node: str) -> list[str]:
    """The files that change when the node's GPUs are configured anew. slurmd writes its pid file at each start."""
    main = list(lines(conf))
    included = [line.path for line in (*main, *_beside(conf, "gres.conf"), *_beside(conf, "cgroup.conf"))]
    optional = [os.path.join(os.path.dirname(conf), name) for name in ("gres.conf", "cgroup.conf")]
    pid_file = _last(main, "slurmdpidfile") or "/var/run/slurmd.pid"
    return sorted({conf, *included, *optional, pid_file.replace("%n", node)})


def _last(among: list[Line], key: str) -> str:
    return next((line.pairs[key] for line in reversed(among) if key in line.pairs), "")


def constrains_devices(conf: str) -> bool:
    """Returns whether a device cgroup holds each job to its GPUs' files."""
    asked = _last(_beside(conf, "cgroup.conf"), "constraindevices").lower() in ("yes", "true", "up", "1")
    return asked and "cgroup" in _last(list(lines(conf)), "taskplugin").lower()


def gres_lines(conf: str, node: str) -> list[dict[str, str]]:
    """The settings of each line of gres.conf that applies to the node."""
    every = (line.pairs for line in _beside(conf, "gres.conf"))
    return [pairs for pairs in every if "nodename" not in pairs or node in expand(pairs["nodename"])]


def autodetects(gres: list[dict[str, str]]) -> bool:
    """A node's own AutoDetect overrides the one for all nodes."""
    choices = sorted((line for line in gres if "autodetect" in line), key=lambda line: "nodename" in line)
    return bool(choices) and choices[-1]["autodetect"].lower() != "off"


def gpu_lines(gres: list[dict[str, str]]) -> list[dict[str, str]]:
    return [line for line in gres if line.get("name", "").lower() == "gpu"]


def gpu_minors(gres: list[dict[str, str]]) -> tuple[int, ...] | None:
    """The N of each /dev/nvidiaN that gres.conf lists as a GPU. None where that does not settle Slurm's list."""
    gpus = gpu_lines(gres)
    if autodetects(gres) or any("multiplefiles" in line for line in gpus):
        return None
    numbers = [file.removeprefix("/dev/nvidia") for line in gpus for file in expand(line.get("file", ""))]
    if not numbers or not all(number.isdecimal() for number in numbers):
        return None
    minors = tuple(map(int, numbers))
    return minors if list(minors) == sorted(minors) else None  # Slurm's releases differ on whether they sort them.


def _configured_gres(main: list[Line], node: str) -> str | None:
    """The node's `Gres=` in slurm.conf, or None for a dynamic node, which has no line there."""
    default = ""
    for pairs in (line.pairs for line in main):
        names = pairs.get("nodename", "")
        if names.upper() == "DEFAULT":
            default = pairs.get("gres", default)
        elif node in expand(names):
            return pairs.get("gres", default)
    return None


def _has_several_types(configured: str | None, gres: list[dict[str, str]]) -> bool:
    """Returns whether the node may have GPUs of two types, as in `Gres=gpu:a100:2,gpu:1g.10gb:7`."""
    if configured is None and autodetects(gres):
        return True
    entries = [entry for entry in (configured or "").lower().split(",") if entry.startswith("gpu:")]
    return len(entries) > 1 or len({line.get("type", "").lower() for line in gpu_lines(gres)}) > 1


def site(path: str | None, node: str) -> Site:
    """What cannot be read stays at Slurm's default."""
    main: list[Line] = []
    minors, several_types = None, False
    with contextlib.suppress(OSError, ValueError):
        if path:
            main = list(lines(path))
            gres = gres_lines(path, node)
            minors, several_types = gpu_minors(gres), _has_several_types(_configured_gres(main, node), gres)
    values = {key: value.lower() for line in main for key, value in line.pairs.items()}

    def seconds(key: str, default: float) -> float:
        text = values.get(key, "")
        return float(text) if text.isdecimal() and int(text) < UNLIMITED else default

    return Site(
        conf=path,
        cluster=values.get("clustername") or None,
        kill_wait=seconds("killwait", Site.kill_wait),
        unkillable_timeout=seconds("unkillablesteptimeout", Site.unkillable_timeout),
        prolog_timeout=seconds("prologtimeout", seconds("prologepilogtimeout", NEVER)) or NEVER,
        epilog_timeout=seconds("epilogtimeout", seconds("prologepilogtimeout", NEVER)) or NEVER,
        gres="gpu" in values.get("grestypes", "").split(","),
        minors=minors,
        several_types=several_types,
        cgroup=bool(values) and values.get("proctracktype", "") in ("", "proctrack/cgroup"),  # It is Slurm's default.
        serial="serial" in values.get("prologflags", ""),
        srun_patience=seconds("messagetimeout", 10) + seconds("batchstarttimeout", 10),
    )
