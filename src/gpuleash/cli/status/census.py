"""Who holds each GPU just now: the document behind `gpuleash status`. Taking it changes nothing.

Any step here can block, so `take` belongs in a process that can be abandoned. docs/commands.md lists the fields.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable
from typing import Any

from gpuleash import moments, settings
from gpuleash.cli import by_hand
from gpuleash.end import verify
from gpuleash.node import nvml
from gpuleash.node.gpus import Devices, gpu_numbers
from gpuleash.observe.judge import Judge
from gpuleash.observe.observer import Observer
from gpuleash.output.describe import Entry, describe
from gpuleash.rule.decide import CANNOT_SEE, END, REPORT, SPARE
from gpuleash.text import processes

VERSION = 1
NVML_SECONDS = 5.0
WORST_FIRST = (END, CANNOT_SEE, REPORT, SPARE)

Document = dict[str, Any]


def take() -> Document:
    """Raises SettingsError."""
    notices: list[str] = []
    chosen = _settings(notices)
    observer = by_hand.observe(moments.STATUS, chosen, dry_run=True)
    # NVML's child holds the GPUs, so it starts after the scan. It answers while the controller does.
    with contextlib.closing(nvml.Nvml()) as session:
        deadline = time.monotonic() + NVML_SECONDS
        verdicts = Judge(observer, notices.append).first_verdicts()
        entries = describe([v for v in verdicts if v.process.devices or v.process.unseen], observer.snapshot)
        try:
            readings, nvml_problem = session.read(deadline - time.monotonic()), None
        except nvml.Unavailable as error:
            readings, nvml_problem = [], str(error)
    holders = [entry for entry in entries if entry["devices"]]
    unseen = [entry for entry in entries if not entry["devices"]]
    gaps = _gaps(observer)
    notices += [*gaps, *observer.snapshot.records.problems]
    notices += [f"NVML cannot read one GPU: {gpu.problem}" for gpu in readings if gpu.minor is None]
    by_minor = {gpu.minor: gpu for gpu in readings if gpu.minor is not None}
    numbers = {*by_minor, *gpu_numbers(set(Devices().files)), *(gpu for entry in holders for gpu in entry["gpus"])}
    return {
        "version": VERSION,
        "node": observer.snapshot.moment.node,
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "mode": chosen.mode,
        "complete": not (unseen or gaps),
        "leftovers": sum(entry["action"] == END for entry in holders),
        "nvml_problem": nvml_problem,
        "gpus": [_gpu(by_minor.get(number) or nvml.Gpu(number), holders) for number in sorted(numbers)],
        "other_holders": _holder_groups(entry for entry in holders if not entry["gpus"]),
        "unseen": [_unseen_group(group) for group in _alike(unseen, "uid", "job", "step")],
        "notices": notices,
    }


def _settings(notices: list[str]) -> settings.Settings:
    try:
        return settings.load()
    except settings.SettingsError:
        with contextlib.suppress(OSError):
            try:
                os.close(os.open(settings.PATH, os.O_RDONLY | os.O_NONBLOCK))
            except PermissionError:
                notices.append(f"{settings.PATH} cannot be read, so the verdicts are by the default settings")
                return settings.Settings()
        raise


def _gaps(observer: Observer) -> list[str]:
    """Why a holder may be missing, beyond the processes that were found and could not be read."""
    gaps = []
    if os.geteuid() != 0:
        gaps.append("without root, gpuleash cannot see what other users' processes hold. Use sudo to see all")
    if observer.scan.denied:
        gaps.append(f"cannot see {processes(observer.scan.denied)}: /proc denies access")
    if not observer.scan.complete:
        gaps.append("processes were born faster than they could be read, so one may have been missed")
    return gaps


def _gpu(gpu: nvml.Gpu, holders: list[Entry]) -> Document:
    dead = verify.dead_pids(gpu)
    missing = False if os.access("/proc/1/stat", os.R_OK) else None  # With hidepid=, it may only be hidden.
    return {
        "gpu": gpu.minor,
        "uuid": gpu.uuid or None,
        "name": gpu.name or None,
        "used_mib": gpu.used_mib,
        "total_mib": gpu.total_mib,
        "unexplained_mib": verify.unexplained_mib(gpu),
        "mig": gpu.mig,
        "unified": gpu.unified,
        "problem": gpu.problem or None,
        "blamed": [{"pid": pid, "mib": mib, "alive": missing if pid in dead else True} for pid, mib in gpu.blamed],
        "holders": _holder_groups(entry for entry in holders if gpu.minor in entry["gpus"]),
    }


def _alike(entries: Iterable[Entry], *keys: str) -> list[list[Entry]]:
    """Each group has its oldest process first."""
    groups: dict[tuple[object, ...], list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: (entry["start"] or 0, entry["pid"])):
        groups.setdefault(tuple(entry[key] for key in keys), []).append(entry)
    return list(groups.values())


def _holder_groups(entries: Iterable[Entry]) -> list[Document]:
    """By program and not by name, because workers often number themselves."""
    groups = _alike(entries, "action", "reason", "uid", "job", "step", "program")
    return [_holder_group(group) for group in sorted(groups, key=lambda group: WORST_FIRST.index(group[0]["action"]))]


def _holder_group(group: list[Entry]) -> Document:
    first, sizes = group[0], [entry["rss_mib"] for entry in group if entry["rss_mib"] is not None]
    return {
        **_owner(group),
        **{key: first[key] for key in ("name", "program", "command", "age_seconds")},
        "rss_mib": round(sum(sizes), 1) if sizes else None,
        "devices": sorted({device for entry in group for device in entry["devices"]}),
        "verdict": first["action"],
        **{key: first[key] for key in ("row", "reason", "why")},
    }


def _unseen_group(group: list[Entry]) -> Document:
    return {**_owner(group), "cause": group[0]["evidence"].get("unreadable")}


def _owner(group: list[Entry]) -> Document:
    return {
        "pid": group[0]["pid"],
        "count": len(group),
        "pids": sorted(entry["pid"] for entry in group),
        **{key: group[0][key] for key in ("user", "uid", "job", "step")},
    }
