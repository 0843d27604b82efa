"""What a sweep could not see and, for `health`, the state of the whole node."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Mapping, Sequence

from gpuleash.model import CANNOT_SEE, END, REPORT, TRESPASS, Decision, Key, Running, Snapshot, Turn
from gpuleash.node.gpu_memory import may_pin, unexplained_mib
from gpuleash.node.gpus import label_of
from gpuleash.node.history import History
from gpuleash.node.nvml import Gpu
from gpuleash.report import trespass
from gpuleash.report.accounting.release import TOLERANCE_MIB
from gpuleash.report.describe import user_name
from gpuleash.report.log import Log
from gpuleash.scan.walk import Walk
from gpuleash.text import processes

NVML_SECONDS = 4.0
CONTAINER_RUNNERS = ("containerd-shim", "conmon")


def say_what_was_missed(snapshot: Snapshot, walk: Walk, refused: Collection[Key], log: Log) -> None:
    for problem in snapshot.records.problems:
        log.notice(problem)
    if walk.denied and snapshot.hook.only_uid is None:
        log.notice(f"cannot see {processes(walk.denied)}: /proc denies access")
    if not walk.complete:
        log.notice("processes were born faster than they could be read, so one may have been missed")
    if refused:
        log.notice(f"the kernel does not let gpuleash signal {processes(len(refused))}")


def log_trespasses(turn: Turn, running: Mapping[int, Running], history: History, log: Log) -> None:
    """Each process is logged once."""
    taken, new = trespass.find(turn.decisions, running, turn.snapshot), dict["int | None", list[Decision]]()
    for decision in turn.decisions:
        if decision.process.key in taken and history.add(decision.process.key, TRESPASS):
            new.setdefault(decision.job, []).append(decision)
    for job, decisions in new.items():
        uid, pids = decisions[0].process.uid, [each.process.pid for each in decisions]
        on, user = sorted({gpu for each in decisions for gpu in taken[each.process.key]}), user_name(uid, turn.snapshot)
        named = label_of(on, turn.snapshot.smi_numbers)
        message = f"job {job} of user {user or uid} is on {named}, which it was not given"
        log.record("trespass", message, job=job, uid=uid, user=user, gpus=on, pids=pids)


def set_gauges(first: Turn, last: Turn, running: Mapping[int, Running], denied: int, log: Log) -> None:
    """Only the first scan of `health` is of the whole node. The last shows what it could not end."""
    taken = trespass.find(first.decisions, running, first.snapshot)
    log.gauges.update(
        leftover_holders=count_leftover_holders(last.decisions),
        survivors=sum(bool(each.devices) for each in last.survivors),
        unowned_holders=sum(each.action == REPORT and _is_a_persons(each, first.snapshot) for each in first.decisions),
        unreadable_processes=denied + sum(each.action == CANNOT_SEE for each in first.decisions),
        trespassing_jobs=len({each.job for each in first.decisions if each.process.key in taken}),
        last_health_timestamp_seconds=time.time(),
    )


def count_leftover_holders(decisions: Iterable[Decision]) -> int:
    """One that is exiting shows no fds, and holds its GPU until it has gone."""
    leftovers = (each for each in decisions if each.action == END)
    return sum(
        bool((each.devices or each.pins) if each.process.exiting else each.process.devices) for each in leftovers
    )


def _is_a_persons(decision: Decision, snapshot: Snapshot) -> bool:
    """What root's container daemon runs is most likely a user's, though nothing says whose."""
    process = decision.process
    in_container = process.contained or any(above.name in CONTAINER_RUNNERS for above in snapshot.ancestors(process))
    return in_container or snapshot.is_a_person(process.uid)


def say_what_nvml_shows(readings: Sequence[Gpu], snapshot: Snapshot, log: Log) -> None:
    for gpu in readings:
        held = any(may_pin(process.devices, gpu.minor) for process in snapshot.processes.values())
        if gpu.problem:
            log.notice(f"NVML cannot read GPU {gpu.smi_index}: {gpu.problem}")
        elif not held and (mib := unexplained_mib(gpu) or 0) > TOLERANCE_MIB:
            log.notice(f"GPU {gpu.smi_index} has {mib} MiB in use, and no process on this node was found to hold it")
