"""Whose a process is, if it has no mark and no slurmstepd above it. Its cgroup, environment or start time may say."""

from __future__ import annotations

from gpuleash.kill import owner
from gpuleash.model import (
    ENVIRONMENT,
    LONG_AGO,
    NEVER,
    NO_EVIDENCE,
    TERM,
    TERM_ABOVE,
    Job,
    JobAnswer,
    JobRun,
    Note,
    Owner,
    Process,
    Running,
    Snapshot,
)

CLOCK_DOUBT_SECONDS = 2.0  # Between the controller's clock and the node's.
LOGINS = ("sshd", "sshd-session", "systemd")
NOBODYS = Owner(kind=owner.UNKNOWN, evidence=NO_EVIDENCE)


def owners(processes: list[Process], running: dict[int, Running], snapshot: Snapshot) -> dict[int, Owner]:
    """Returns, by pid, the owner of each of these processes."""
    by_environment, by_start = _by_environment(processes, snapshot), _by_start(processes, running, snapshot)
    return {
        process.pid: _by_cgroup(process, snapshot)
        or by_environment.get(process.pid)
        or by_start.get(process.pid)
        or _by_history(process, running, snapshot)
        or _by_user(process, running, snapshot)
        for process in processes
    }


def is_orphan(process: Process, snapshot: Snapshot) -> bool:
    """Returns whether the process is known to have lost the parent that started it."""
    parent = snapshot.tree.get(process.ppid)
    if parent is None or parent.uid != process.uid:
        return process.ppid in snapshot.adopters
    if parent.ppid == 1 and parent.name == "systemd":  # systemd --user adopts its user's orphans.
        return parent.job is None
    # In a container, PID 1 may be the user's own shell, and so the real parent.
    return process.ppid in snapshot.adopters and not _may_have_started(parent, process)


def _may_have_started(parent: Process, child: Process) -> bool:
    is_anothers_fork = child.forked and child.program != parent.program
    return child.mark == parent.mark and child.session in (parent.session, child.pid) and not is_anothers_fork


def _by_cgroup(process: Process, snapshot: Snapshot) -> Owner | None:
    """Returns the job whose cgroup it is in, or None.

    Slurm has put it there, as pam_slurm_adopt does with a rank that came over ssh.
    """
    if not (process.cgroup and process.job and snapshot.is_a_person(process.uid)):
        return None
    record = snapshot.records.job(process.job)
    if record and record.uid not in (None, process.uid):
        return None
    run = JobRun(job=process.job, during=process.started)
    return Owner(kind=owner.JOB, evidence=ENVIRONMENT, job=process.job, runs=(run,))


# SLURM_JOB_ID


def _by_environment(processes: list[Process], snapshot: Snapshot) -> dict[int, Owner]:
    """Returns by pid the jobs that SLURM_JOB_ID names.

    An orphan that names a job is that job's with all below it, if they hold a GPU and have no terminal.
    """
    trees: dict[int, list[Process]] = {}
    for process in processes:
        if orphan := _orphan_above(process, snapshot):
            trees.setdefault(orphan.pid, []).append(process)
    found: dict[int, Owner] = {}
    for pid, tree in trees.items():
        if _is_detached_gpu_work(tree) and (named := _job_named_by(snapshot.tree[pid], snapshot)):
            found.update(dict.fromkeys((process.pid for process in tree), named))
    return found


def _orphan_above(process: Process, snapshot: Snapshot) -> Process | None:
    orphan = next((each for each in snapshot.with_ancestors(process) if is_orphan(each, snapshot)), None)
    return orphan if orphan and orphan.uid == process.uid and not snapshot.marked_step(orphan) else None


def _is_detached_gpu_work(tree: list[Process]) -> bool:
    return any(each.devices for each in tree) and not any(each.terminal or each.start is None for each in tree)


def _job_named_by(orphan: Process, snapshot: Snapshot) -> Owner | None:
    if orphan.job is None or not snapshot.is_a_person(orphan.uid) or _is_contradicted(orphan, snapshot):
        return None
    run = JobRun(job=orphan.job, during=orphan.started, restarts=orphan.restarts)
    if not _began_before_the_end(run, snapshot):  # The variable is only stale.
        return None
    named = Owner(kind=owner.JOB, evidence=ENVIRONMENT, job=orphan.job, runs=(run,))
    return named.but(kind=owner.UNKNOWN) if _may_be_hidden(orphan, orphan.job, snapshot) else named


def _is_contradicted(orphan: Process, snapshot: Snapshot) -> bool:
    """Returns whether the job is of another cluster, or the name of a damaged record gives the orphan's mark to
    another.
    """
    if orphan.cluster and snapshot.occasion.cluster and orphan.cluster != snapshot.occasion.cluster:
        return True
    return snapshot.records.damaged.get(orphan.step_id, orphan.job) != orphan.job


def _may_be_hidden(orphan: Process, job: int, snapshot: Snapshot) -> bool:
    """Returns whether the job may still run, unseen.

    With PrivateData=jobs, the controller answers for another user's job as it does for a forgotten one.
    """
    answer = snapshot.answers.get(job)
    is_anothers = snapshot.occasion.user is not None and orphan.job_uid not in (None, orphan.uid)
    return is_anothers and answer is not None and answer.ended is None


def _began_before_the_end(run: JobRun, snapshot: Snapshot) -> bool:
    """Returns whether a process that began at `run.during` did so before the job's end, if it has one yet."""
    record, answer = snapshot.records.job(run.job, run.node), snapshot.answers.get(run.job)
    if answer is None or (record and run.during <= (record.ended or 0)):
        return True
    if not answer.over:
        return not _latest_run_had_its_epilog(record, answer)
    return run.during <= _latest_possible_end(answer, bool(record and record.awaits_epilog), snapshot)


def _latest_run_had_its_epilog(record: Job | None, answer: JobAnswer) -> bool:
    """Returns whether the job's latest run has had its Epilog here.

    The controller calls a job COMPLETING until its Epilog has returned on every node.
    """
    if record is None or record.ended is None or record.awaits_epilog:
        return False
    return answer.started is not None and answer.started < record.ended


def _latest_possible_end(answer: JobAnswer, epilog_was_lost: bool, snapshot: Snapshot) -> float:
    """Returns the latest time at which a process can have begun in the job.

    Once hooks were running, an Epilog would have recorded the exact end of any job that left something.
    """
    before_hooks = answer.asked if snapshot.records.first_hook is None else snapshot.records.first_hook
    if answer.ended is None:  # The controller has forgotten the job.
        return before_hooks
    rounded_up = answer.ended + 1
    return rounded_up if epilog_was_lost else max(answer.ended, min(rounded_up, before_hooks))


# Unowned=adopt


def _by_start(processes: list[Process], running: dict[int, Running], snapshot: Snapshot) -> dict[int, Owner]:
    """Returns by pid the owners under Unowned=adopt.

    A holder, with what would respawn it, belongs to the jobs that its user had here when it began.
    """
    runs: dict[int, dict[int, JobRun]] = {}  # By pid and job.
    for holder in (each for each in processes if each.devices and each.uid in snapshot.jobs_of):
        line = _with_respawners(holder, snapshot)
        # What runs under an older process may have been started for a newer job, so any of the line's jobs counts.
        possible = {run.job: run for each in reversed(line) for run in _possible_runs(each, running, snapshot)}
        for process in _adoptable(line, snapshot):
            runs.setdefault(process.pid, {}).update(possible)
    return {pid: adopter for pid, each in runs.items() if (adopter := _adopter(list(each.values()), snapshot))}


def _with_respawners(holder: Process, snapshot: Snapshot) -> list[Process]:
    """Returns the holder and its user's processes above it, short of a login that holds no GPU."""
    line = [holder]
    for above in snapshot.ancestors(holder):
        if above.uid != holder.uid or above.pid not in snapshot.processes:
            break
        if _is_a_login(above, snapshot) and not above.devices:
            break
        line.append(above)
    return line


def _is_a_login(process: Process, snapshot: Snapshot) -> bool:
    if process.terminal or process.is_multiplexer or process.program_name in LOGINS:
        return True
    parent = snapshot.tree.get(process.ppid)
    started_by_another_user = parent is None or parent.uid != process.uid  # Such as sshd or cron.
    return started_by_another_user and not is_orphan(process, snapshot)


def _adoptable(line: list[Process], snapshot: Snapshot) -> list[Process]:
    """Returns the line, up to the last process that surely began during a job.

    Nothing, if it works for an older holder.
    """
    count = max((at + 1 for at, process in enumerate(line) if _surely_had_a_job(process, snapshot)), default=0)
    return [] if any(older.devices for older in line[count:]) else line[:count]


def _surely_had_a_job(process: Process, snapshot: Snapshot) -> bool:
    runs = _runs_not_over_at_its_start(process, snapshot)
    return any(_start_of(run.job, snapshot)[1] < process.started for run in runs)


def _possible_runs(process: Process, running: dict[int, Running], snapshot: Snapshot) -> list[JobRun]:
    runs = _runs_not_over_at_its_start(process, snapshot)
    possible = [run for run in runs if _start_of(run.job, snapshot)[0] < process.started]
    if process.started > snapshot.jobs_asked_at:  # The controller's answer is older than the process.
        possible += _running_for(process.uid, running)
    return possible


def _running_for(uid: int, running: dict[int, Running]) -> list[JobRun]:
    return [JobRun(job=each.job, during=each.began) for each in running.values() if each.uid == uid]


def _runs_not_over_at_its_start(process: Process, snapshot: Snapshot) -> list[JobRun]:
    """Returns the runs of its user's jobs that were not over when it began.

    Those are what the controller lists here, and what only an Epilog's record remembers.
    """
    jobs = set(snapshot.jobs_of[process.uid])
    for record in snapshot.records.every_job():
        if record.uid == process.uid and record.began and process.started < (record.ended or 0):
            jobs.add(record.job)
    runs = (JobRun(job=job, during=process.started, node=snapshot.occasion.node) for job in jobs)
    return [run for run in runs if _began_before_the_end(run, snapshot)]


def _start_of(job: int, snapshot: Snapshot) -> tuple[float, float]:
    """Returns the earliest and the latest that the job can have begun on this node."""
    record, answer = snapshot.records.job(job, snapshot.occasion.node), snapshot.answers.get(job)
    prolog, started = record.began if record else None, answer.started if answer else None
    if started is None:
        return (prolog, prolog) if prolog else (LONG_AGO, NEVER)
    if prolog:
        return min(prolog, started), min(prolog, started + 1)
    return started - CLOCK_DOUBT_SECONDS, started + 1


def _adopter(runs: list[JobRun], snapshot: Snapshot) -> Owner | None:
    """Returns an owner that ends with the last of these runs, or None if there are none."""

    def end(run: JobRun) -> float:
        known = owner.job_ended_at(run, snapshot)
        return NEVER if known is None else known

    if any(snapshot.settings_of(run.job).unowned != "adopt" for run in runs):
        return None
    in_order = tuple(sorted(runs, key=lambda run: run.job))
    return Owner(kind=owner.ADOPTING_JOBS, evidence=NO_EVIDENCE, job=max(in_order, key=end).job, runs=in_order)


# What has lost its evidence, and Unowned=reap


def _by_history(process: Process, running: dict[int, Running], snapshot: Snapshot) -> Owner | None:
    """Returns the job for which a sweep sent SIGTERM to it or to a process above it, or None.

    gpuleash's own SIGTERM may have ended the process above this one, which was the evidence for both.
    """
    sigterm = _sigterm_to_its_line(process, snapshot)
    if sigterm is None or sigterm.job is None:
        return None
    during = running[sigterm.job].began if sigterm.job in running else LONG_AGO
    return Owner(kind=owner.JOB, evidence=ENVIRONMENT, job=sigterm.job, runs=(JobRun(job=sigterm.job, during=during),))


def _sigterm_to_its_line(process: Process, snapshot: Snapshot) -> Note | None:
    line = (each for each in snapshot.with_ancestors(process) if each.uid == process.uid)
    return next(filter(None, (snapshot.note(each, kind) for each in line for kind in (TERM, TERM_ABOVE))), None)


def _by_user(process: Process, running: dict[int, Running], snapshot: Snapshot) -> Owner:
    """Returns its user's jobs as its owner under Unowned=reap, and otherwise nobody.

    Under Unowned=reap, a holder may stay for as long as its user has any job on the node.
    """
    is_holder = process.devices or (process.exiting and _sigterm_to_its_line(process, snapshot))
    was_asked_about = process.uid in snapshot.jobs_of and process.started < snapshot.jobs_asked_at
    if not (is_holder and was_asked_about and snapshot.settings_of(None).unowned == "reap"):
        return NOBODYS
    runs = [_latest_run(job, snapshot) for job in snapshot.jobs_of[process.uid]]
    return Owner(kind=owner.USERS_JOBS, evidence=NO_EVIDENCE, runs=(*runs, *_running_for(process.uid, running)))


def _latest_run(job: int, snapshot: Snapshot) -> JobRun:
    answer = snapshot.answers.get(job)
    return JobRun(job=job, during=(answer and answer.started) or LONG_AGO, node=snapshot.occasion.node)
