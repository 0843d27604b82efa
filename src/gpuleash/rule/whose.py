"""1. Whose is it? Only positive evidence condemns: a missing record may cost a leak, and never a process."""

from __future__ import annotations

from gpuleash.model import (
    CANNOT_SEE,
    DESCENT,
    END,
    MARK,
    NO_EVIDENCE,
    PROTECTED,
    SEEN,
    SPARE,
    TERM,
    Process,
    Snapshot,
    Step,
    Verdict,
    is_ordinary,
)
from gpuleash.rule import unmarked

SLURM_PROGRAMS = ("slurmd", "slurmstepd", "slurmctld", "slurmdbd", "slurmscriptd")
SIGTERM, SIGCONT = 15, 18
# SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGTERM, SIGXCPU and the real-time signals.
STOP_REQUESTS = {1, 2, 3, 10, 12, 14, SIGTERM, 24, *range(34, 65)}


def judge(snapshot: Snapshot) -> dict[int, Verdict]:
    families = unmarked.families(snapshot)
    verdicts = {pid: _judge(process, snapshot, families.get(pid)) for pid, process in snapshot.suspects.items()}
    _condemn_supervisors(verdicts, snapshot)
    return {pid: _unless_protected(verdict, snapshot) for pid, verdict in verdicts.items()}


def owner_of(process: Process, snapshot: Snapshot) -> tuple[int, Step | None]:
    """Descent outweighs the mark. It gives no step under a slurmstepd that has no record."""
    if stepd := next((above for above in snapshot.ancestors(process) if above.is_stepd), None):
        return DESCENT, snapshot.step_under(stepd)
    step = snapshot.marked_step(process)
    return MARK if step else NO_EVIDENCE, step


def _judge(process: Process, snapshot: Snapshot, orphan: Process | None) -> Verdict:
    evidence, step = owner_of(process, snapshot)
    job = step.job if step else process.job if evidence == DESCENT else None
    spared = Verdict(
        process=process, action=SPARE, evidence=evidence, reason="step-live", job=job, step=step,
        settings=snapshot.settings_of(job, step),
    )  # fmt: skip
    if step:
        verdict = _of_step(spared, step, snapshot)
    else:
        verdict = spared if evidence == DESCENT else unmarked.judge(spared, orphan, snapshot)
    if verdict.action != END and evidence != DESCENT and _user_asks(verdict, snapshot):
        verdict = verdict.but(action=END, reason="user-asked")
    if verdict.action != END:
        return verdict
    # One that is exiting shows no fds, and its GPU is not yet free.
    earlier = (claim.devices for kind in (SEEN, TERM) if (claim := snapshot.claim(process, kind)))
    return verdict.but(stake=verdict.stake.union(process.devices, *earlier))


def _of_step(spared: Verdict, step: Step, snapshot: Snapshot) -> Verdict:
    process, settings, moment = spared.process, spared.settings, snapshot.moment
    live, job_end, seen = step.id in snapshot.live, snapshot.job_end(step), snapshot.claim(process, SEEN)
    if spared.evidence == DESCENT and (live or (step.ended is None and job_end is None)):
        if live and _had_sigkill(step, snapshot) and _is_hidden(process, snapshot):
            # Slurm drains the node if it stays, so its grace is no longer than Slurm's patience.
            since = moment.time - max(0, settings.grace_seconds - moment.limit)
            return spared.but(action=END, reason="hidden-task", since=since, hurry=True)
        return spared
    record = snapshot.records.job(step.job, step.node)
    kept = step.keep or settings.reap_at == "job" or bool(record and record.keep)
    if job_end is not None:
        if not (process.devices or settings.scope == "all" or seen or _follows_a_leftover(process, snapshot)):
            return _without_gpu(spared)
        since = job_end if kept or not seen or seen.time >= job_end else min(seen.time, step.ended or seen.time)
        return _condemned(spared, step, "job-over", since, snapshot)
    if live:
        failed = any(task == process.task for task, _, _ in step.failures) or moment.judges(process)
        if failed and not kept and moment.only_uid is None and _is_the_steps(process, snapshot):
            return _condemned(spared, step, "task-crashed", seen.time if seen else moment.time, snapshot)
        return spared.but(reason=_name_in_live_step(process, snapshot))
    if kept or (moment.only_uid is not None and moment.kind.ends):  # Without root, only the controller's word counts.
        return spared.but(reason="kept-for-job" if kept else "job-not-over")
    if _is_the_steps(process, snapshot):
        since = min(seen.time if seen else snapshot.now, step.ended or snapshot.now)
        return _condemned(spared, step, "step-over", since, snapshot)
    return spared.but(reason="kept-for-job") if process.devices else _without_gpu(spared)


def _is_the_steps(process: Process, snapshot: Snapshot) -> bool:
    """A step owns the holders that its own sweep found, and what follows from them. The rest is the job's.

    A holder that turns up later in that sweep may be a daemon's, unless the step left no daemon.
    """
    if snapshot.claim(process, SEEN) or _follows_a_leftover(process, snapshot):
        return True
    no_daemon = all((*key, SEEN) in snapshot.claims for key in snapshot.bystanders)
    return bool(process.devices) and snapshot.moment.judges(process) and no_daemon


def _follows_a_leftover(process: Process, snapshot: Snapshot) -> bool:
    """It was respawned by one, or started after that one's SIGTERM."""
    for above in snapshot.ancestors(process):
        term = snapshot.claim(above, TERM)
        if above.mark == process.mark and snapshot.claim(above, SEEN):
            return bool(process.devices or (term and process.started >= term.time - 0.01))
    return False


def _condemned(spared: Verdict, step: Step, reason: str, since: float, snapshot: Snapshot) -> Verdict:
    """The shim records raw signals and statuses. A shell passes on its child's death by signal N as 128 + N."""
    process, recent = spared.process, since - max(spared.settings.grace_seconds, 1)
    deaths = {status & 0x7F or (status >> 8) - 128 for task, status, _ in step.failures if task == process.task}
    times = dict(step.signals)
    sent = {number for number, time in times.items() if time >= max(recent, process.started)}
    near = step.session in (0, process.session) and (step.ended or since) >= recent  # A daemon leaves the session.
    crashed = near and bool(deaths) and not (sent | deaths) & STOP_REQUESTS
    if SIGTERM in sent and step.stepd[0] in step.orphans and abs(times[SIGTERM] - times.get(SIGCONT, 0)) < 2:
        asked = had_term = not any(p.pid in step.orphans for p in (process, *snapshot.ancestors(process)))
    else:
        asked = near and not process.forked and bool((sent | deaths) & STOP_REQUESTS)
        asked, had_term = asked or (process.handles_term is not False and bool(sent & STOP_REQUESTS)), False
    return spared.but(action=END, reason=reason, since=since, asked=asked, had_term=had_term, crashed=crashed)


def _without_gpu(spared: Verdict) -> Verdict:
    return spared.but(action=CANNOT_SEE, reason="unreadable") if spared.process.unseen else spared.but(reason="no-gpu")


def _had_sigkill(step: Step, snapshot: Snapshot) -> bool:
    """The shim has confirmed that it was Slurm's. For an older shim, which only saw its canary die, the controller."""
    answer = snapshot.answers.get(step.job)
    confirmed = step.gpus is not None or (answer is not None and answer.state not in ("RUNNING", "SUSPENDED"))
    return snapshot.moment.kind.after_sigkill and snapshot.moment.step == step.id and confirmed


def _is_hidden(process: Process, snapshot: Snapshot) -> bool:
    """linuxproc drops a name with white space and a dead first thread, with all below them, and spares its own name."""
    line = [process, *snapshot.ancestors(process)]
    line = line[: next(at for at, above in enumerate(line) if at and above.is_stepd)]
    return process.name == "slurmstepd" or any(p.zombie or any(c in p.name for c in " \t\n\v\f\r") for p in line)


def _name_in_live_step(process: Process, snapshot: Snapshot) -> str:
    """A fork keeps its maker's nvidia-uvm fd, and none of the signs of a context. NVML may only veto."""
    if not (process.devices and unmarked.is_orphan(process, snapshot)):
        return "step-live"
    inherited = process.forked and "nvidia-uvm" in process.devices and not (process.has_context or process.unseen)
    daemon = process.session == process.pid
    return "dead-rank-worker" if inherited and not daemon and process.pid not in snapshot.blamed else "orphan"


def _user_asks(verdict: Verdict, snapshot: Snapshot) -> bool:
    """`gpuleash reap --orphans`: an orphan that holds a GPU, and the holders below it."""
    process, wish = verdict.process, snapshot.moment.orphans_of
    job = verdict.step.job if verdict.step else verdict.job or process.job
    if wish != (process.uid, job) or (process.mark and job is None):
        return False
    if not process.devices:
        return process.exiting and snapshot.claim(process, TERM) is not None
    line = (p for p in (process, *snapshot.ancestors(process)) if p.devices and p.pid not in snapshot.own)
    return any(unmarked.is_orphan(p, snapshot) or snapshot.claim(p, SEEN) for p in line)


def _condemn_supervisors(verdicts: dict[int, Verdict], snapshot: Snapshot) -> None:
    """What is above a condemned holder, and has the same owner, would respawn it."""
    for holder in [v for v in verdicts.values() if v.action == END and v.process.devices]:
        if holder.evidence == NO_EVIDENCE or holder.reason == "user-asked":
            continue
        for above in snapshot.ancestors(holder.process):
            other = verdicts.get(above.pid)
            if not other or other.owner != holder.owner or other.evidence != holder.evidence:
                break
            if other.action != END and holder.step and holder.since is not None and holder.evidence == MARK:
                other = _condemned(other, holder.step, holder.reason, holder.since, snapshot)
            if other.action == END:
                verdicts[above.pid] = other.but(stake=other.stake | holder.stake)


def _unless_protected(verdict: Verdict, snapshot: Snapshot) -> Verdict:
    """Kernel threads never reach the snapshot."""
    process, settings, above = verdict.process, verdict.settings, snapshot.ancestors(verdict.process)
    protected = verdict.but(action=SPARE, evidence=PROTECTED)
    if process.pid == 1 or process.pid in snapshot.own or _is_slurms(process, above, verdict.step):
        return protected.but(reason="system")
    as_user = [snapshot.exempt_as.get(process.uid, {}).get(entry) for entry in settings.exempt_users]
    programs = {snapshot.real_paths.get(path, path) for path in settings.exempt_programs}
    if any(as_user) or any(p.program in programs for p in (process, *above) if p.pid in snapshot.suspects):
        return protected.but(reason="exempt")
    daemon = above and above[0].name == "nvidia-cuda-mps" and not is_ordinary(above[0].uid, snapshot.uid_min)
    if daemon and not verdict.step:
        return protected.but(reason="mps-server")
    if verdict.action == END and process.start is None:  # It has no identity to signal.
        return verdict.but(action=CANNOT_SEE, reason="unreadable")
    if verdict.action == END and (None in as_user or (programs and not (process.program or process.exiting))):
        return protected.but(action=CANNOT_SEE, reason="maybe-exempt")
    return verdict


def _is_slurms(process: Process, above: list[Process], step: Step | None) -> bool:
    """Under slurmstepd, root's processes are Slurm's helpers, unless the step itself is root's."""
    nearest = next((p for p in (process, *above) if p.uid == 0 and p.program_name in SLURM_PROGRAMS), None)
    if process.uid != 0 or nearest is None:
        return False
    return nearest is process or not (nearest.is_stepd and step and step.uid == 0)
