"""Who holds each GPU just now: the document behind `gpuleash status`. Taking it changes nothing.

Any step here can block, so `take` belongs in a process that can be abandoned. docs/commands.md lists the fields.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from gpuleash import settings
from gpuleash.cli import advice, by_hand
from gpuleash.hooks import table
from gpuleash.hooks.sweep import Sweep
from gpuleash.kill import drain, loop, owner, rule
from gpuleash.model import CANNOT_SEE, END, KILL, REPORT, SPARE, Decision, Snapshot, gpu_numbers
from gpuleash.node import deadline, gpu_memory, nvml, proc, settings_file
from gpuleash.node.gpus import Devices, label_of
from gpuleash.node.slurm import ControllerError
from gpuleash.report import health, trespass
from gpuleash.report.describe import Entry, describe, user_name
from gpuleash.scan import gpus
from gpuleash.scan.full import FullScan
from gpuleash.scan.quick import QuickScan
from gpuleash.scan.walk import Walk
from gpuleash.text import processes

VERSION = 1
NVML_SECONDS = 5.0
WORST_FIRST = (END, CANNOT_SEE, REPORT, SPARE)

Document = dict[str, Any]


class Allocation(NamedTuple):
    job: int
    uid: int
    gpus: frozenset[int] | None


def take() -> Document:
    """Raises SettingsError."""
    notices: list[str] = []
    hook = by_hand.from_here(table.STATUS, dry_run=True)
    chosen = _settings(hook.node, notices)
    sweep = Sweep(QuickScan(hook, chosen, table.looks_at), deadline.Caller())
    with contextlib.closing(sweep.full.nvml) as session:
        readings = session.read(NVML_SECONDS)
        sweep.full.find_gpu_order()
        snapshot = sweep.ask_controller(sweep.full.scan())
    drained, allocations = _ask_controller(sweep.full, snapshot)
    everyone = [each for each in rule.decide(snapshot) if each.process.ppid != os.getpid()]
    decisions = list(filter(_may_hold, everyone))
    entries = _entries(decisions, advice.reap_commands(everyone, snapshot), snapshot)
    holders, unseen = (
        [entry for entry in entries if entry["devices"]],
        [entry for entry in entries if not entry["devices"]],
    )
    gaps = _gaps(sweep.full.quick.walk)
    notices += [
        event["message"] for event in sweep.log.events if session.problem not in event["message"] or not session.problem
    ]
    notices += [*gaps, *snapshot.records.problems]
    notices += [f"NVML cannot read GPU {gpu.smi_index}: {gpu.problem}" for gpu in readings if gpu.minor is None]
    by_minor = {gpu.minor: gpu for gpu in readings if gpu.minor is not None}
    numbers = {*by_minor, *gpu_numbers(Devices(chosen.devices).files), *(gpu for each in holders for gpu in each["on"])}
    return {
        "version": VERSION,
        "node": hook.node,
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "mode": chosen.mode,
        "slurm": snapshot.site.conf is not None,
        "complete": not (unseen or gaps),
        "leftovers": health.count_leftover_holders(decisions),
        "overdue": sum(_is_overdue(each, snapshot) for each in decisions),
        "nvml_problem": session.problem or None,
        "drain": drained,
        "gpus": [
            _gpu(by_minor.get(number) or nvml.Gpu(number), holders, snapshot, allocations) for number in sorted(numbers)
        ],
        "other_holders": _holder_groups(entry for entry in holders if not entry["on"]),
        "unseen": [_unseen_group(group) for group in _alike(unseen, "uid", "job", "step")],
        "notices": notices,
    }


def _may_hold(decision: Decision) -> bool:
    process = decision.process
    return bool(process.devices or process.unseen or (process.exiting and (decision.devices or decision.pins)))


def _is_overdue(decision: Decision, snapshot: Snapshot) -> bool:
    """Returns whether it is a leftover that pins a GPU after its grace, and after the time that its signals take."""
    if decision.action != END or not decision.pins or snapshot.now < decision.grace_ends:
        return False
    if sigkill := snapshot.note(decision.process, KILL):
        return snapshot.now > sigkill.time + decision.settings.kill_wait_seconds
    return decision.settings.mode != "enforce" or snapshot.now > decision.grace_ends + loop.HOPELESS_SECONDS


def _entries(decisions: list[Decision], commands: dict[int, str], snapshot: Snapshot) -> list[Entry]:
    """A holder is shown on the GPUs that it pins or, if it pins none, on those that it has open."""
    taken = trespass.find(decisions, owner.running_jobs(snapshot), snapshot)
    entries = describe(decisions, snapshot)
    for decision, entry in zip(decisions, entries):
        process, sigkill = decision.process, snapshot.note(decision.process, KILL)
        devices = decision.devices or decision.pins if process.exiting else process.devices
        pinned = entry["gpus"] or (gpu_numbers(decision.pins) if process.exiting else [])
        entry.update(devices=sorted(devices), on=pinned or gpu_numbers(devices), pins=bool(decision.pins))
        entry.update(killed=sigkill and round(snapshot.now - sigkill.time), mode=decision.settings.mode)
        entry.update(taken=taken.get(process.key, ()), reap=None if sigkill else commands.get(process.pid))
    return entries


def _settings(node: str, notices: list[str]) -> settings.Settings:
    try:
        return settings_file.load(node=node)
    except settings.SettingsError:
        for place in filter(settings_file.exists, settings_file.candidates()):
            with contextlib.suppress(OSError):
                try:
                    os.close(os.open(place, os.O_RDONLY | os.O_NONBLOCK))
                except PermissionError:
                    notices.append(f"{place} cannot be read, so this goes by the default settings")
                    return settings.Settings()
        raise


def _ask_controller(full: FullScan, snapshot: Snapshot) -> tuple[Document | None, list[Allocation]]:
    """Why the node is out of service, and its jobs. Of one that has run no step here, only the controller knows."""
    drained, node = None, snapshot.hook.node
    running = owner.running_jobs(snapshot).values()
    jobs = {each.job: Allocation(each.job, each.uid, gpus.given_to_job(each.job, snapshot)) for each in running}
    if not snapshot.site.conf or full.squeue.failed:
        return drained, list(jobs.values())
    with contextlib.suppress(ControllerError):
        controller = full.squeue.controller
        state = controller.node(node)
        if state.flags & drain.OUT_OF_SERVICE:
            drained = {"reason": state.reason, "by_gpuleash": state.reason.startswith(drain.PREFIX)}
        for uid, theirs in controller.jobs_on(node).items():
            for job in (job for job, answer in theirs.items() if answer.state == "RUNNING"):
                if job not in jobs or jobs[job].gpus is None:
                    jobs[job] = Allocation(job, uid, gpus.devices_of(controller.gpus(job, node), snapshot.site))
    return drained, list(jobs.values())


def _gaps(walk: Walk) -> list[str]:
    """Why a holder may be missing, beyond the processes that were found and could not be read."""
    gaps = []
    if os.geteuid() != 0:
        gaps.append("without root, gpuleash cannot see what other users' processes hold. Use sudo to see all")
    if walk.denied:
        gaps.append(f"cannot see {processes(walk.denied)}: /proc denies access")
    if not walk.complete:
        gaps.append("processes were born faster than they could be read, so one may have been missed")
    return gaps


def _gpu(gpu: nvml.Gpu, holders: list[Entry], snapshot: Snapshot, allocations: list[Allocation]) -> Document:
    dead = gpu_memory.dead_pids(gpu)
    own = [entry for entry in holders if gpu.minor in entry["on"]]
    # With hidepid= it may only be hidden. In a container it may be the host's, unless a leftover explains it.
    is_local = proc.has_host_pids() or any(
        entry["action"] == END or entry["reason"] == "dead-rank-worker" for entry in own
    )
    missing = False if is_local and os.access("/proc/1/stat", os.R_OK) else None
    owners = [job for job in allocations if gpu.minor in (job.gpus or ())]
    return {
        "gpu": gpu.minor,
        "index": gpu.smi_index,
        "label": label_of([gpu.minor or 0], snapshot.smi_numbers),
        "allocated": [{"job": job.job, "uid": job.uid, "user": user_name(job.uid, snapshot)} for job in owners],
        "uuid": gpu.uuid or None,
        "name": gpu.name or None,
        "used_mib": gpu.used_mib,
        "total_mib": gpu.total_mib,
        "unexplained_mib": gpu_memory.unexplained_mib(gpu),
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
    groups = _alike(
        entries, "action", "why", "reap", "pins", "uid", "job", "step", "program", "script", "trespassing", "survivor"
    )
    return [_holder_group(group) for group in sorted(groups, key=lambda group: WORST_FIRST.index(group[0]["action"]))]


def _holder_group(group: list[Entry]) -> Document:
    first, sizes = group[0], [entry["rss_mib"] for entry in group if entry["rss_mib"] is not None]
    return {
        **_owner(group),
        **{key: first[key] for key in ("name", "program", "script", "command", "age_seconds")},
        "rss_mib": round(sum(sizes), 1) if sizes else None,
        "devices": sorted({device for entry in group for device in entry["devices"]}),
        "verdict": first["action"],
        **{key: first[key] for key in ("row", "reason", "why", "jobs", "mode", "trespassing", "pins", "reap")},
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
