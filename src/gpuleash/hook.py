"""What the prolog and epilog scripts run. On a clean node it ends after one look, before any costly import."""

from __future__ import annotations

import os

from gpuleash import moments, settings
from gpuleash.moments import Moment
from gpuleash.node import deadline, proc, state
from gpuleash.node.state import Job, Records
from gpuleash.observe.observer import Observer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from gpuleash.node.deadline import Allow

REFUSE_JOB = 3  # The one exit code that the prolog script passes on to Slurm.
SETTINGS = "settings"  # The shim only wants the settings read.
DONE_FD = 3  # The shim waits for it to close.
MOMENTS = {
    "prolog": {
        "prolog_slurmd": moments.PROLOG,
        "gpuleash:before-step": moments.BEFORE_STEP,
        "gpuleash:settings": SETTINGS,
    },
    "epilog": {"epilog_slurmd": moments.EPILOG, **{f"gpuleash:{name}": name for name in moments.OF_ONE_STEP}},
}


def main(script: str, arguments: list[str]) -> int:
    context = os.environ.get("SLURM_SCRIPT_CONTEXT")
    if script not in MOMENTS or not context or os.geteuid() != 0 or "--dry-run" in arguments:
        from gpuleash.cli import scripts

        return scripts.main(script, arguments)
    code = deadline.run(lambda allow: _guarded(script, context, allow))
    if code is None:
        _complain(f"the {script} was killed or passed its deadline, and gave up")
    return code or 0


def _guarded(script: str, context: str, allow: Allow) -> int:
    _silence(2, DONE_FD if "GPULEASH_STEP" in os.environ else 1)
    try:
        if context not in MOMENTS[script]:
            _complain(f"the {script} script was run as {context}, and did nothing. Check slurm.conf")
            return 0
        if context.endswith("_slurmd"):
            state.note_run(script)
        return _run(_moment(MOMENTS[script][context]), allow)
    except Exception:
        import traceback

        _complain(f"the {script} failed: {traceback.format_exc()}")
        return 0


def _silence(*fds: int) -> None:
    """slurmd and the shim read these to their end, and would wait for a child that the watchdog has given up on."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd in fds:
        os.dup2(null, fd)


def _moment(name: str) -> Moment:
    env = os.environ
    moment = Moment(name, job=int(env["SLURM_JOB_ID"]), node=env.get("SLURMD_NODENAME", ""), time=proc.now())
    moment.cluster, moment.gpus = env.get("SLURM_CLUSTER_NAME"), env.get("SLURM_JOB_GPUS", "")
    if name in moments.OF_ONE_STEP:
        step, task, gentle, time, limit = map(int, env["GPULEASH_STEP"].split()[:5])
        moment.step, moment.task, moment.gentle = step, task, bool(gentle)
        moment.time, moment.limit = time / 1000, limit / 1000
    return moment


def _run(moment: Moment, allow: Allow) -> int:
    stamp, understood = state.settings_stamp(), True
    try:
        chosen = settings.load()
    except settings.SettingsError as error:
        # The shim goes on marking, so that what leaks meanwhile is ended once the file is mended.
        chosen, understood = settings.Settings(mode="audit"), False
        _complain(f"{error}. Nothing is ended until this is fixed")
    problems = []
    try:
        state.write_for_shim(stamp, chosen.mode, chosen.grace_seconds)
    except OSError as error:
        problems.append(f"cannot write under {state.ROOT}, so new steps get no mark: {error}")
    if chosen.mode == "off" or moment.name == SETTINGS:
        return 0
    recorded = state.load()
    recorded.problems += problems
    job = _note_job(moment, recorded)
    observer = Observer(moment, chosen, recorded)
    suspects = observer.look().suspects.values()
    clean = observer.is_clean()
    if job and (not clean or any(process.job == job.job or process.mark for process in suspects)):
        _write(recorded, state.write_job, job)
    if not understood or (clean and not (chosen.metrics_file and not os.path.lexists(chosen.metrics_file))):
        observer.tidy(swept=understood)
        return 0
    if moment.name == moments.AFTER_BATCH:
        from gpuleash.observe import judge
        from gpuleash.output import words

        if chosen.mode == "enforce":
            words.warn_of_job_end(judge.Judge(observer, lambda notice: None).first_verdicts(), chosen.grace_seconds)
        return 0
    from gpuleash import sweep

    return REFUSE_JOB if sweep.Sweep(observer, allow).run().blocks_job else 0


def _note_job(moment: Moment, recorded: Records) -> Job | None:
    """Add what slurmd has just said to the records. Returns an Epilog's record, which a clean node need not keep."""
    if moment.name not in (moments.PROLOG, moments.EPILOG) or moment.job is None:
        return None
    moment.node = moment.node or recorded.node or os.uname().nodename.partition(".")[0]
    if recorded.first_hook is None:
        recorded.first_hook = moment.time
        _write(recorded, state.write_node, moment.time, moment.node, os.environ.get("SLURM_CONF", ""))
    job = recorded.job(moment.job, moment.node)
    keep = os.environ.get("SPANK_GPULEASH") == "job"
    if moment.name == moments.PROLOG and keep == bool(job and job.keep):
        return None
    if job is None:
        job = Job(moment.job, moment.node)
        recorded.jobs.append(job)
    if moment.name == moments.EPILOG:
        job.ended = moment.time
        return job
    job.keep = keep
    _write(recorded, state.write_job, job)
    return None


def _write(recorded: Records, write: Callable[..., None], *arguments: object) -> None:
    try:
        write(*arguments)
    except OSError as error:
        recorded.problems.append(f"cannot write under {state.ROOT}: {error}")


def _complain(message: str) -> None:
    """In a child of its own, because the settings or the log may be what hangs."""

    def write(allow: Allow) -> int:
        allow(5)
        _silence(1, 2)
        from gpuleash.output import log

        log.complain(message)
        return 0

    deadline.run(write)
