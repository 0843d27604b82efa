"""What the prolog and epilog scripts run. On a clean node it ends after one scan, before any costly import."""

from __future__ import annotations

import os
import select

from gpuleash import settings
from gpuleash.hooks import clean, table, tidy
from gpuleash.model import Hook, Job
from gpuleash.node import deadline, proc, records, settings_file
from gpuleash.node.deadline import Caller
from gpuleash.scan.quick import QuickScan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

DONE_FD = 3  # The shim waits for it to close.


def is_slurms_call(arguments: list[str]) -> bool:
    """Returns whether slurmd or the shim is running the script. When a person does, that proves nothing of any job."""
    return bool(os.environ.get("SLURM_SCRIPT_CONTEXT")) and os.geteuid() == 0 and "--dry-run" not in arguments


def main(script: str) -> int:
    context = os.environ["SLURM_SCRIPT_CONTEXT"]
    if not (hook := table.OF_SCRIPT[script].get(context)):
        _complain(f"the {script} script was run as {context}, and did nothing. Check slurm.conf")
        return 0
    if hook.watches_orphans:
        from gpuleash.hooks import orphan_watch

        orphan_watch.watch(_this_call(hook), lambda call: _supervised(script, hook, lambda caller: _run(call, caller)))
        return 0
    return _supervised(script, hook, lambda caller: _run(_this_call(hook), caller))


def _supervised(script: str, hook: Hook, work: Callable[[Caller], int]) -> int:
    def guarded(caller: Caller) -> int:
        _silence(2)
        if not hook.closes_step:  # That one keeps its step until it has looked, even if its supervisor is killed.
            _silence(DONE_FD if "GPULEASH_STEP" in os.environ else 1)
        try:
            return work(caller)
        except Exception:
            import traceback

            _complain(f"the {script} failed: {traceback.format_exc()}")
            return 0

    code = deadline.run(guarded)
    if code is None:
        _complain(f"the {script} was killed or passed its deadline, and gave up")
    return code or 0


def _silence(*fds: int) -> None:
    """slurmd and the shim read these to their end, and would wait for a child that has gone on alone."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd in fds:
        os.dup2(null, fd)


def _shim_has_stopped_waiting() -> bool:
    """It closes its end of the pipe before it lets the step end."""
    pipe = select.poll()
    pipe.register(DONE_FD, select.POLLERR)
    return bool(pipe.poll(0))


def _this_call(hook: Hook) -> Hook:
    env = os.environ
    node = env.get("SLURMD_NODENAME") or records.load().node or os.uname().nodename.partition(".")[0]
    hook = hook.but(job=int(env["SLURM_JOB_ID"]), node=node, cluster=env.get("SLURM_CLUSTER_NAME"))
    if "GPULEASH_STEP" not in env:
        return hook.but(time=proc.now(), gpus=env.get("SLURM_JOB_GPUS", ""))
    step, _, _, time, limit = map(int, env["GPULEASH_STEP"].split())
    tasks = frozenset(map(int, env["GPULEASH_TASKS"].split()))
    hook = hook.but(only_job=hook.job) if hook.looks_at == table.NO_STEP else hook
    only_step = step if hook.looks_at == table.ITS_STEP and hook.ends else None
    return hook.but(step=step, only_step=only_step, tasks=tasks, time=time / 1000, limit=limit / 1000)


def _run(hook: Hook, caller: Caller) -> int:
    by_slurmd, understood = hook.opens_job or hook.closes_job, True
    if by_slurmd:
        records.note_run(hook.name)
    try:
        chosen = settings_file.load(node=hook.node)
    except settings.SettingsError as error:
        # The shim goes on marking, so that what leaks meanwhile is ended with its job once the file is mended.
        chosen, understood = settings.Settings(mode="audit"), False
        _complain(f"{error}. Nothing is ended until this is fixed")
    told = _note_job(hook, chosen) if by_slurmd else None
    if chosen.is_off:
        if told and hook.closes_job:
            records.remove(records.job_path(told))
        return 0
    quick = QuickScan(hook, chosen, table.looks_at, told)
    snapshot = quick.scan()
    if hook.closes_step:
        quick.learn(came_late=_shim_has_stopped_waiting())
        _silence(DONE_FD)
    is_clean = clean.is_clean(snapshot, quick.walk.denied)
    may_have_left_something = not is_clean or any(p.job == hook.job or p.mark for p in snapshot.processes.values())
    if told and hook.closes_job and may_have_left_something:
        _write(records.write_job, told)
    to_greet = hook.precedes_work and hook.has_stderr and os.path.lexists(records.busy_path(hook.job))
    needs_metrics = by_slurmd and chosen.metrics_file and not os.path.lexists(chosen.metrics_file)
    if not understood or (is_clean and not (to_greet or needs_metrics)):
        tidy.tidy(snapshot, quick.sought, snapshot.settled and not quick.walk.denied)
        return 0
    from gpuleash.hooks import sweep

    # Two jobs that share a daemon may end together. Each looks again after its record is written, so one sees both.
    sweep.Sweep(quick, caller).run(None if by_slurmd else snapshot)
    return 0


def _note_job(hook: Hook, chosen: settings.Settings) -> Job:
    """What slurmd has just said of the job. A Prolog's word is recorded here, and an Epilog's if it is needed."""
    env, recorded = os.environ, records.load(only_job=hook.job)
    if not (recorded.node or chosen.is_off):  # Once a boot.
        first_hook = hook.time if recorded.first_hook is None else recorded.first_hook
        _write(records.write_node, first_hook, hook.node, env.get("SLURM_CONF", ""))
    job = recorded.job(hook.job, hook.node) or Job(job=hook.job or 0, node=hook.node)
    job = job.but(uid=int(env["SLURM_JOB_UID"]) if "SLURM_JOB_UID" in env else job.uid)
    job = job.but(gpus=hook.gpus or job.gpus, partition=env.get("SLURM_JOB_PARTITION") or job.partition)
    if hook.closes_job:
        this_run = [job.began or 0, *(step.born for step in recorded.steps.values())]  # It may have had no Prolog.
        return job.but(ended=hook.time, began=min((t for t in this_run if t > (job.ended or 0)), default=None))
    job = job.but(began=hook.time, keep=env.get("SPANK_GPULEASH") == "job", user=env.get("SLURM_JOB_USER", ""))
    job = job.but(sluid=env.get("SLURM_JOB_SLUID", ""))
    _write(records.write_job, job, _for_the_shim(job, chosen.of_partition(job.partition)))
    return job


def _for_the_shim(job: Job, chosen: settings.Settings) -> dict[str, object]:
    """Returns what the shim needs of the settings. A death signal cannot be taken back, so it is spared any doubt."""
    may_be_exempt = (entry in (job.user, str(job.uid)) or entry[0] == "@" for entry in chosen.exempt_users)
    is_tied = chosen.mode == "enforce" and not (chosen.exempt_programs or any(may_be_exempt))
    wait_ms = int((chosen.grace_seconds + chosen.kill_wait_seconds) * 1000)
    return {"mode": chosen.mode, "reap_at": chosen.reap_at, "tied": int(is_tied), "wait_ms": wait_ms}


def _write(write: Callable[..., None], *arguments: object) -> None:
    try:
        write(*arguments)
    except OSError as error:
        _complain(f"cannot write under {records.ROOT}, so new steps may not be tracked: {error}")


def _complain(message: str) -> None:
    """In a child of its own, because the settings or the log may be what hangs."""

    def write(caller: Caller) -> int:
        caller.allow(5)
        _silence(1, 2)
        from gpuleash.report import log

        log.complain(message)
        return 0

    deadline.run(write)
