"""What a sweep could not see and, for `health`, the state of the whole node."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence

from gpuleash.model import CANNOT_SEE, REPORT, Key, Snapshot, Verdict, gpu_numbers, is_ordinary
from gpuleash.node.claims import Claims
from gpuleash.node.meter import may_pin, unexplained_mib
from gpuleash.node.nvml import Gpu
from gpuleash.report.describe import user_name
from gpuleash.report.log import Log
from gpuleash.report.release import TOLERANCE_MIB
from gpuleash.scan.observer import TRESPASS
from gpuleash.scan.scan import Scan
from gpuleash.text import processes

CONTAINER_RUNNERS = ("containerd-shim", "conmon")


def say_what_was_missed(snapshot: Snapshot, scan: Scan, refused: Collection[Key], journal: Log) -> None:
    for problem in snapshot.records.problems:
        journal.notice(problem)
    if scan.denied and snapshot.moment.only_uid is None:
        journal.notice(f"cannot see {processes(scan.denied)}: /proc denies access")
    if not scan.complete:
        journal.notice("processes were born faster than they could be read, so one may have been missed")
    if refused:
        journal.notice(f"the kernel does not let gpuleash signal {processes(len(refused))}")


def trespasses(verdicts: Sequence[Verdict], snapshot: Snapshot, gpus: Sequence[Gpu]) -> dict[Key, set[int]]:
    """The processes of running jobs that are on GPUs which their job was not given. It is never a reason to kill.

    CUDA may open GPUs that it does not use. So where NVML lists a job's memory, only those GPUs count.
    """
    jobs = {verdict.process.pid: verdict.job for verdict in verdicts}
    used: dict[int | None, set[int | None]] = {}
    for minor, pid in ((gpu.minor, pid) for gpu in gpus for pid, _ in gpu.blamed if pid in jobs):
        used.setdefault(jobs[pid], set()).add(minor)
    found = {}
    for verdict in verdicts:
        running = snapshot.running.get(verdict.job or 0)
        given = snapshot.site.gpus(running.gpus) if running else None
        held = set(gpu_numbers(verdict.process.devices))
        if given is not None and (taken := (held & used[verdict.job] if verdict.job in used else held) - given):
            found[verdict.process.key] = taken
    return found


def is_a_persons(verdict: Verdict, snapshot: Snapshot) -> bool:
    """What root's container daemon runs is most likely a user's, though nothing says whose."""
    process = verdict.process
    in_container = process.contained or any(p.name in CONTAINER_RUNNERS for p in snapshot.ancestors(process))
    return in_container or is_ordinary(process.uid, snapshot.uid_min)


def take(
    verdicts: Sequence[Verdict],
    snapshot: Snapshot,
    survivors: Sequence[Verdict],
    denied: int,
    gpus: Sequence[Gpu],
    claims: Claims,
    journal: Log,
) -> None:
    taken = trespasses(verdicts, snapshot, gpus)
    trespassers = [verdict for verdict in verdicts if verdict.process.key in taken]
    for job in {verdict.job for verdict in trespassers}:
        if new := [v.process for v in trespassers if v.job == job and claims.take(v.process.key, TRESPASS)]:
            on, user = sorted(set().union(*(taken[process.key] for process in new))), user_name(new[0].uid, snapshot)
            message = (
                f"job {job} of user {user or new[0].uid} is on GPU {', '.join(map(str, on))}, which it was not given"
            )
            journal.record("trespass", message, job=job, uid=new[0].uid, user=user, gpus=on, pids=[p.pid for p in new])
    journal.gauges.update(
        survivors=sum(bool(verdict.stake) for verdict in survivors),
        unowned_holders=sum(verdict.action == REPORT and is_a_persons(verdict, snapshot) for verdict in verdicts),
        unreadable_processes=denied + sum(verdict.action == CANNOT_SEE for verdict in verdicts),
        trespassing_jobs=len({verdict.job for verdict in trespassers}),
        last_health_timestamp_seconds=time.time(),
    )
    for gpu in gpus:
        held = any(may_pin(process.devices, gpu.minor) for process in snapshot.suspects.values())
        if gpu.problem:
            journal.notice(f"NVML cannot read {'one GPU' if gpu.minor is None else f'GPU {gpu.minor}'}: {gpu.problem}")
        elif not held and (mib := unexplained_mib(gpu) or 0) > TOLERANCE_MIB:
            journal.notice(f"GPU {gpu.minor} has {mib} MiB in use, and no process on this node was found to hold it")
