"""What the prolog and epilog scripts run. On a clean node it ends after one look, before any costly import."""

from __future__ import annotations

import os

from gpuleash import settings
from gpuleash.hooks import table as moments
from gpuleash.hooks.table import Kind, Moment
from gpuleash.kill import tidy
from gpuleash.model import Job, Records
from gpuleash.node import deadline, proc, records, settings_file, shim_settings
from gpuleash.node.deadline import Caller
from gpuleash.scan.observer import Observer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

DONE_FD = 3  # The shim waits for it to close.


def main(script: str, arguments: list[str]) -> int:
    context = os.environ.get("SLURM_SCRIPT_CONTEXT")
    if script not in moments.OF_SCRIPT or not context or os.geteuid() != 0 or "--dry-run" in arguments:
        from gpuleash.cli import scripts

        return scripts.main(script, arguments)
    if not (kind := moments.OF_SCRIPT[script].get(context)):
        _complain(f"the {script} script was run as {context}, and did nothing. Check slurm.conf")
        return 0
    if kind.watches_ranks:
        from gpuleash.hooks import rank_watch

        rank_watch.watch(_moment(kind), lambda moment: _supervised(script, lambda caller: _run(moment, caller)))
        return 0
    return _supervised(script, lambda caller: _run(_moment(kind), caller))


def _supervised(script: str, work: Callable[[Caller], int]) -> int:
    def guarded(caller: Caller) -> int:
        _silence(2, DONE_FD if "GPULEASH_STEP" in os.environ else 1)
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


def _moment(kind: Kind) -> Moment:
    env = os.environ
    node = env.get("SLURMD_NODENAME") or records.load().node or os.uname().nodename.partition(".")[0]
    moment = Moment(kind=kind, job=int(env["SLURM_JOB_ID"]), node=node, cluster=env.get("SLURM_CLUSTER_NAME"))
    if "GPULEASH_STEP" not in env:
        return moment.but(time=proc.now(), gpus=env.get("SLURM_JOB_GPUS", ""))
    step, task, _, time, limit = map(int, env["GPULEASH_STEP"].split()[:5])
    tasks = frozenset(map(int, env.get("GPULEASH_TASKS", str(task)).split()))  # An older shim names one task.
    return moment.but(step=step, tasks=tasks, time=time / 1000, limit=limit / 1000)


def _run(moment: Moment, caller: Caller) -> int:
    kind, stamp, understood = moment.kind, settings_file.stamp(), True
    by_slurmd = kind.opens_job or kind.closes_job
    if by_slurmd:
        records.note_run(kind.name)
    try:
        chosen = settings_file.load(node=moment.node)
    except settings.SettingsError as error:
        # The shim goes on marking, so that what leaks meanwhile is ended with its job once the file is mended.
        chosen, understood = settings.Settings(mode="audit"), False
        _complain(f"{error}. Nothing is ended until this is fixed")
    _write(shim_settings.write, stamp, chosen)
    if chosen.is_off or kind.seeks == moments.NOTHING:
        return 0
    told = _note_job(moment) if by_slurmd else None
    observer = Observer(moment, chosen, told)
    snapshot = observer.look()
    clean = observer.is_clean(snapshot)
    if told and kind.closes_job and (not clean or any(p.job == told.job or p.mark for p in snapshot.suspects.values())):
        _write(records.write_job, told)
    if by_slurmd:
        _note_quiet(clean and understood and bool(snapshot.records.gres) and not chosen.partitions)
    to_greet = kind.precedes_work and kind.tells and os.path.lexists(records.busy_path(moment.job))
    needs_metrics = by_slurmd and chosen.metrics_file and not os.path.lexists(chosen.metrics_file)
    if not understood or (clean and not (to_greet or needs_metrics)):
        tidy.tidy(snapshot, observer.sought, snapshot.settled and not observer.scan.denied)
        return 0
    from gpuleash.hooks import sweep

    # Two jobs that share a daemon may end together. Each looks again after its record is written, so one sees both.
    sweep.Sweep(observer, caller).run(None if by_slurmd else snapshot)
    return 0


def _note_job(moment: Moment) -> Job:
    """What slurmd has just said of the job. A Prolog's word is recorded here, and an Epilog's if it is needed."""
    env, recorded = os.environ, records.load(only_job=moment.job)
    if recorded.gres is None:
        _note_node(moment, recorded)
    job = recorded.job(moment.job, moment.node) or Job(job=moment.job or 0, node=moment.node)
    job = job.but(uid=int(env["SLURM_JOB_UID"]) if "SLURM_JOB_UID" in env else job.uid)
    job = job.but(gpus=moment.gpus or job.gpus, partition=env.get("SLURM_JOB_PARTITION") or job.partition)
    if moment.kind.closes_job:
        this_run = (
            job.began or 0,
            *(step.born for step in recorded.steps.values()),
        )  # It may have had no Prolog.
        return job.but(ended=moment.time, began=min((t for t in this_run if t > (job.ended or 0)), default=None))
    job = job.but(began=moment.time, keep=env.get("SPANK_GPULEASH") == "job", user=env.get("SLURM_JOB_USER", ""))
    _write(records.write_job, job)
    return job


def _note_node(moment: Moment, recorded: Records) -> None:
    """Once a boot."""
    from gpuleash.node import slurmconf

    conf = os.environ.get("SLURM_CONF", "")
    first_hook = moment.time if recorded.first_hook is None else recorded.first_hook
    _write(records.write_node, first_hook, moment.node, conf, slurmconf.site(slurmconf.locate(conf), moment.node).gres)


def _note_quiet(quiet: bool) -> None:
    if not quiet:
        records.remove(records.QUIET)
    elif not os.path.lexists(records.QUIET):
        records.touch(records.QUIET)


def _write(write: Callable[..., None], *arguments: object) -> None:
    try:
        write(*arguments)
    except OSError as error:
        _complain(f"cannot write under {records.ROOT}, so new steps may get no mark: {error}")


def _complain(message: str) -> None:
    """In a child of its own, because the settings or the log may be what hangs."""

    def write(caller: Caller) -> int:
        caller.allow(5)
        _silence(1, 2)
        from gpuleash.report import log

        log.complain(message)
        return 0

    deadline.run(write)
