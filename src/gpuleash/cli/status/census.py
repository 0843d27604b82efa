"""Who holds each GPU just now: the document behind `gpuleash status`. Taking it changes nothing.

Any step here can block, so `take` belongs in a process that can be abandoned. docs/commands.md lists the fields.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable
from typing import Any

from gpuleash import rule, settings
from gpuleash.cli import by_hand
from gpuleash.hooks import table as moments
from gpuleash.hooks.sweep import Sweep
from gpuleash.kill import drain
from gpuleash.model import CANNOT_SEE, END, KILL, REPORT, SPARE, Running, Snapshot, gpu_numbers
from gpuleash.node import meter, nvml, proc, settings_file
from gpuleash.node.deadline import Caller
from gpuleash.node.gpus import Devices
from gpuleash.node.slurm import ControllerError
from gpuleash.report import stock
from gpuleash.report.describe import Entry, describe, user_name
from gpuleash.scan.inquiry import Inquiry
from gpuleash.scan.observer import Observer
from gpuleash.text import processes

VERSION = 1
NVML_SECONDS = 5.0
WORST_FIRST = (END, CANNOT_SEE, REPORT, SPARE)

Document = dict[str, Any]


def take() -> Document:
    """Raises SettingsError."""
    notices: list[str] = []
    moment = by_hand.moment(moments.STATUS, dry_run=True)
    chosen = _settings(moment.node, notices)
    observer = Observer(moment, chosen)
    sweep = Sweep(observer, Caller())
    snapshot = sweep.survey.look()
    # NVML's child holds the GPUs, so it starts after the scan. It answers while the controller does.
    with contextlib.closing(nvml.Nvml()) as session:
        deadline = time.monotonic() + NVML_SECONDS
        snapshot = sweep.inquire(snapshot)
        drained, allocations = _ask_controller(sweep.survey.inquiry, snapshot)
        try:
            readings, nvml_problem = session.read(deadline - time.monotonic()), None
        except nvml.Unavailable as error:
            readings, nvml_problem = [], str(error)
    snapshot = snapshot.but(blamed=frozenset(pid for gpu in readings for pid, _ in gpu.blamed))
    verdicts = [
        v for v in rule.decide(snapshot) if v.process.devices or v.process.unseen or (v.stake and v.process.exiting)
    ]
    verdicts = [verdict for verdict in verdicts if verdict.process.pid != session.pid]
    entries, taken = describe(verdicts, snapshot), stock.trespasses(verdicts, snapshot, readings)
    for verdict, entry in zip(verdicts, entries):
        killed = snapshot.claim(verdict.process, KILL)
        devices = verdict.stake if verdict.process.exiting else verdict.process.devices
        entry.update(devices=sorted(devices), gpus=gpu_numbers(devices), taken=taken.get(verdict.process.key, ()))
        entry.update(killed=killed and round(snapshot.now - killed.time), mode=verdict.settings.mode)
    notices += [event["message"] for event in sweep.journal.events]
    holders = [entry for entry in entries if entry["devices"]]
    unseen = [entry for entry in entries if not entry["devices"]]
    gaps = _gaps(observer)
    notices += [*gaps, *snapshot.records.problems]
    notices += [f"NVML cannot read one GPU: {gpu.problem}" for gpu in readings if gpu.minor is None]
    by_minor = {gpu.minor: gpu for gpu in readings if gpu.minor is not None}
    numbers = {
        *by_minor,
        *gpu_numbers(set(Devices(chosen.devices).files)),
        *(gpu for entry in holders for gpu in entry["gpus"]),
    }
    return {
        "version": VERSION,
        "node": moment.node,
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "mode": chosen.mode,
        "complete": not (unseen or gaps),
        "leftovers": sum(entry["action"] == END for entry in holders),
        "nvml_problem": nvml_problem,
        "drain": drained,
        "gpus": [
            _gpu(by_minor.get(number) or nvml.Gpu(number), holders, snapshot, allocations) for number in sorted(numbers)
        ],
        "other_holders": _holder_groups(entry for entry in holders if not entry["gpus"]),
        "unseen": [_unseen_group(group) for group in _alike(unseen, "uid", "job", "step")],
        "notices": notices,
    }


def _settings(node: str, notices: list[str]) -> settings.Settings:
    try:
        return settings_file.load(node=node)
    except settings.SettingsError:
        with contextlib.suppress(OSError):
            try:
                os.close(os.open(settings_file.path(), os.O_RDONLY | os.O_NONBLOCK))
            except PermissionError:
                notices.append(f"{settings_file.path()} cannot be read, so the verdicts are by the default settings")
                return settings.Settings()
        raise


def _ask_controller(inquiry: Inquiry, snapshot: Snapshot) -> tuple[Document | None, list[Running]]:
    """Why the node is out of service, and its jobs. Of one that has run no step here, only the controller knows."""
    drained, jobs, node = None, dict(snapshot.running), snapshot.moment.node
    if not snapshot.site.conf or inquiry.failed:
        return drained, list(jobs.values())
    with contextlib.suppress(ControllerError):
        state = inquiry.controller.node(node)
        if state.flags & drain.OUT_OF_SERVICE:
            drained = {"reason": state.reason, "by_gpuleash": state.reason.startswith(drain.PREFIX)}
        for uid, theirs in inquiry.controller.jobs_on(node).items():
            for job in (job for job, answer in theirs.items() if answer.state == "RUNNING" and job not in jobs):
                jobs[job] = Running(job=job, uid=uid, began=snapshot.now, gpus=inquiry.controller.gpus(job, node))
    return drained, list(jobs.values())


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


def _gpu(gpu: nvml.Gpu, holders: list[Entry], snapshot: Snapshot, allocations: list[Running]) -> Document:
    dead = meter.dead_pids(gpu)
    own = [entry for entry in holders if gpu.minor in entry["gpus"]]
    # With hidepid= it may only be hidden. In a container it may be the host's, unless a leftover explains it.
    is_local = proc.has_host_pids() or any(
        entry["action"] == END or entry["reason"] == "dead-rank-worker" for entry in own
    )
    missing = False if is_local and os.access("/proc/1/stat", os.R_OK) else None
    owners = [job for job in allocations if gpu.minor in (snapshot.site.gpus(job.gpus) or ())]
    return {
        "gpu": gpu.minor,
        "index": gpu.smi_index,
        "allocated": [{"job": job.job, "uid": job.uid, "user": user_name(job.uid, snapshot)} for job in owners],
        "uuid": gpu.uuid or None,
        "name": gpu.name or None,
        "used_mib": gpu.used_mib,
        "total_mib": gpu.total_mib,
        "unexplained_mib": meter.unexplained_mib(gpu),
        "mig": gpu.mig,
        "unified": gpu.unified,
        "problem": gpu.problem or None,
        "blamed": [{"pid": pid, "mib": mib, "alive": missing if pid in dead else True} for pid, mib in gpu.blamed],
        "holders": _holder_groups(own, gpu.minor),
    }


def _alike(entries: Iterable[Entry], *keys: str) -> list[list[Entry]]:
    """Each group has its oldest process first."""
    groups: dict[tuple[object, ...], list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: (entry["start"] or 0, entry["pid"])):
        groups.setdefault(tuple(entry[key] for key in keys), []).append(entry)
    return list(groups.values())


def _holder_groups(entries: Iterable[Entry], gpu: int | None = None) -> list[Document]:
    """By program and not by name, because workers often number themselves."""
    entries = [
        entry | {"trespassing": gpu in entry["taken"], "survivor": entry["killed"] is not None} for entry in entries
    ]
    groups = _alike(entries, "action", "reason", "uid", "job", "step", "program", "trespassing", "survivor")
    return [_holder_group(group) for group in sorted(groups, key=lambda group: WORST_FIRST.index(group[0]["action"]))]


def _holder_group(group: list[Entry]) -> Document:
    first, sizes = group[0], [entry["rss_mib"] for entry in group if entry["rss_mib"] is not None]
    return {
        **_owner(group),
        **{key: first[key] for key in ("name", "program", "command", "age_seconds")},
        "rss_mib": round(sum(sizes), 1) if sizes else None,
        "devices": sorted({device for entry in group for device in entry["devices"]}),
        "verdict": first["action"],
        **{key: first[key] for key in ("row", "reason", "why", "jobs", "mode", "trespassing")},
        "sigkill_seconds_ago": first["killed"],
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
