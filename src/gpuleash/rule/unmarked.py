"""1. Whose is it, if it has no mark and no slurmstepd above it? Its environment may say, or the time of its start."""

from __future__ import annotations

from gpuleash.model import (
    CANNOT_SEE,
    END,
    ENVIRONMENT,
    LONG_AGO,
    NEVER,
    RELAYED,
    REPORT,
    TERM,
    JobAnswer,
    Process,
    Snapshot,
    Verdict,
    is_ordinary,
)

CLOCK_DOUBT = 2.0  # Between the controller's clock and the node's.
LOGINS = ("sshd", "sshd-session", "systemd")


def is_orphan(process: Process, snapshot: Snapshot) -> bool:
    parent = snapshot.tree.get(process.ppid)
    if parent and parent.ppid == 1 and parent.uid == process.uid and parent.name == "systemd":
        return parent.job is None  # systemd --user adopts its user's orphans.
    return process.ppid in snapshot.adopters


def is_multiplexer(process: Process) -> bool:
    """tmux or screen. Whoever fakes this only keeps their own processes."""
    return process.program_name.lower().replace(":", "-").partition("-")[0] in ("tmux", "screen")


def families(snapshot: Snapshot) -> dict[int, Process]:
    """For each process in the family of a user's orphan that names a job, holds a GPU and has no terminal: it."""
    members: dict[int, list[Process]] = {}
    for process in snapshot.suspects.values():
        orphan = next((p for p in (process, *snapshot.ancestors(process)) if is_orphan(p, snapshot)), None)
        if orphan and orphan.job is not None and orphan.uid == process.uid and not snapshot.marked_step(orphan):
            members.setdefault(orphan.pid, []).append(process)
    found = {}
    for pid, family in members.items():
        orphan, here = snapshot.tree[pid], snapshot.moment.cluster
        elsewhere = orphan.cluster and here and orphan.cluster != here
        belied = snapshot.records.damaged.get(orphan.step_id, orphan.job) != orphan.job
        if elsewhere or belied or not is_ordinary(orphan.uid, snapshot.uid_min):
            continue
        if any(p.devices for p in family) and not any(p.terminal or p.start is None for p in family):
            found.update({p.pid: orphan for p in family})
    return found


def judge(spared: Verdict, orphan: Process | None, snapshot: Snapshot) -> Verdict:
    process = spared.process
    line = (p for p in (process, *snapshot.ancestors(process)) if p.uid == process.uid)
    told = next(filter(None, (snapshot.claim(p, kind) for p in line for kind in (TERM, RELAYED))), None)
    if orphan and orphan.job and (verdict := _by_environment(spared, orphan, orphan.job, snapshot)):
        return verdict
    if snapshot.jobs_of and (verdict := _by_start(spared, snapshot)):
        return verdict
    if told and told.job:  # SIGTERM may have ended the process above it that was its evidence.
        verdict = _by_environment(spared, process.but(start=0), told.job, snapshot)
        return verdict if verdict and told.job not in snapshot.running else spared.but(reason="job-not-over")
    if not (process.devices or (told and process.exiting)):
        return spared.but(action=CANNOT_SEE, reason="unreadable") if process.unseen else spared.but(reason="no-gpu")
    asked, jobs = snapshot.jobs_of.get(process.uid, (LONG_AGO, {}))
    busy = any(_end_of(job, answer, snapshot) is None for job, answer in jobs.items())
    busy = busy or any(running.uid == process.uid for running in snapshot.running.values())
    if spared.settings.unowned == "reap" and process.started < asked and not busy:
        return spared.but(action=END, reason="user-has-no-job")
    return spared.but(action=REPORT, reason="unowned")


def _by_environment(spared: Verdict, orphan: Process, job: int, snapshot: Snapshot) -> Verdict | None:
    """None if the orphan began after its job ended: the variable is then only stale."""
    named = spared.but(evidence=ENVIRONMENT, job=job, settings=snapshot.settings_of(job))
    ended = snapshot.epilog_time(job, "", orphan.started)
    if ended is not None and not any(step.born <= ended for step in snapshot.live_steps(job)):
        return named.but(action=END, reason="job-over", since=ended)
    answer, first_hook = snapshot.answers.get(job), snapshot.records.first_hook
    record = snapshot.records.job(job)
    unsaid = record is not None and (record.ended or 0) < (record.began or 0) < orphan.started  # Its Epilog was lost.
    requeued = unsaid and answer and answer.state == "PENDING" and orphan.started < answer.asked
    if requeued and not snapshot.live_steps(job):
        return named.but(action=END, reason="job-over")
    # With PrivateData=jobs, the controller answers for another user's job as it does for a forgotten one.
    may_be_hidden = snapshot.moment.only_uid is not None and orphan.job_uid not in (None, orphan.uid)
    if answer is None or not answer.over or snapshot.live_steps(job) or (may_be_hidden and answer.ended is None):
        return named.but(reason="job-not-over")
    cutoff = answer.asked if first_hook is None else first_hook
    if answer.ended is not None:
        # The controller rounds down to whole seconds. Once hooks were running, the Epilog has had its exact say.
        cutoff = max(answer.ended, min(answer.ended + 1, NEVER if unsaid else cutoff))
    if orphan.started > min(cutoff, answer.asked):
        return None
    return named.but(action=END, reason="job-over", since=LONG_AGO if answer.ended is None else answer.ended + 1)


def _end_of(job: int, answer: JobAnswer, snapshot: Snapshot) -> float | None:
    """A job is COMPLETING during its own Epilog."""
    record = snapshot.records.job(job, snapshot.moment.node)
    if record and record.ended and job not in snapshot.running and (answer.over or answer.state == "COMPLETING"):
        return record.ended
    return (answer.ended or LONG_AGO) if answer.over and not snapshot.live_steps(job) else None


def _by_start(spared: Verdict, snapshot: Snapshot) -> Verdict | None:
    """`Unowned=adopt`: a holder, with what would respawn it, belongs to the jobs that its user had when it began."""
    process = spared.process
    below = (p for p in snapshot.suspects.values() if p.devices and p.uid == process.uid)
    lines = [line for holder in below if process in (line := _respawners(holder, snapshot))]
    if not lines:
        return None
    top = next((p for p in reversed(lines[0]) if _possible_jobs(p, snapshot)), None)
    if top is None or lines[0].index(process) > lines[0].index(top):
        return None
    if any(older.devices for older in lines[0][lines[0].index(top) + 1 :]):  # It is a worker of older work.
        return None
    # What runs under an older process may have been started for a newer job.
    ends = {job: end for line in lines for p in line for job, end in _possible_jobs(p, snapshot, True).items()}
    if any(snapshot.settings_of(job).unowned != "adopt" for job in ends):
        return None
    last = max(ends, key=lambda job: NEVER if ends[job] is None else ends[job] or 0)
    adopted = spared.but(job=last, jobs=tuple(sorted(ends)), settings=snapshot.settings_of(last))
    if None in ends.values():
        return adopted.but(reason="adopted")
    stake = frozenset().union(*(line[0].devices for line in lines))
    return adopted.but(action=END, reason="adopted-job-over", since=ends[last], stake=stake)


def _respawners(holder: Process, snapshot: Snapshot) -> list[Process]:
    """The holder and what is above it, short of a login: a terminal, a multiplexer, or what a root daemon started."""
    line = [holder]
    for above in snapshot.ancestors(holder):
        parent = snapshot.tree.get(above.ppid)
        opened = not is_orphan(above, snapshot) and (parent is None or parent.uid != above.uid)
        login = opened or above.terminal or is_multiplexer(above) or above.program_name in LOGINS
        if above.uid != holder.uid or above.pid not in snapshot.suspects or (login and not above.devices):
            break
        line.append(above)
    return line


def _possible_jobs(process: Process, snapshot: Snapshot, in_doubt: bool = False) -> dict[int, float | None]:
    """The jobs that its user surely had here when it began, or with `in_doubt` may have had, each with its end."""
    asked, jobs = snapshot.jobs_of.get(process.uid, (LONG_AGO, {}))
    found = {}
    for past in (record for each in snapshot.records.jobs.values() for record in each if record.uid == process.uid):
        if process.uid in snapshot.jobs_of and past.began and past.began < process.started < (past.ended or 0):
            found[past.job] = past.ended  # The controller may have forgotten it.
    for job, answer in jobs.items():
        record, end = snapshot.records.job(job, snapshot.moment.node), _end_of(job, answer, snapshot)
        began = min((record and record.began) or NEVER, NEVER if answer.started is None else answer.started + 1)
        if in_doubt and not (record and record.began):
            began = LONG_AGO if answer.started is None else answer.started - CLOCK_DOUBT
        elif in_doubt:
            began = min(began, NEVER if answer.started is None else answer.started)
        if began < process.started and (end is None or process.started < end):
            found[job] = end
    if in_doubt and process.started > asked:  # The answer is older than the process, so the node's word counts.
        found.update({job: None for job, running in snapshot.running.items() if running.uid == process.uid})
    return found
