"""Whether the hooks really run: their own notes, held against the jobs that this node has had since they were wired."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpuleash.cli.doctor import Finding, Findings, ago, error, ok, queue, warning
from gpuleash.cli.doctor.patient import Patient
from gpuleash.cli.install import wiring
from gpuleash.node import programs, slurmconf, state

SLACK_SECONDS = 2  # The controller has its own clock, and rounds down.


def hooks_ran(patient: Patient) -> Findings:
    # Read before the queue, so that the job behind each is either listed or over.
    prolog, step = state.last_run("prolog"), _last_step()
    try:
        jobs = queue.jobs(patient, f"--nodelist={patient.node}")
    except programs.ProgramError:  # The check of the controller says so.
        return
    for script in ("prolog", "epilog"):
        if (since := wired_since(patient, script)) is None:
            continue
        due = _prologs_due(patient, jobs, step) if script == "prolog" else _epilogs_due(patient, jobs, prolog)
        yield _held_against(patient, script, since, max(due, default=(0, "")))


def _held_against(patient: Patient, script: str, since: float, latest: tuple[float, str]) -> Finding:
    (due, occasion), ran = latest, state.last_run(script)
    if due >= since and (ran is None or ran < since):
        return error(f"{occasion}, and gpuleash's {script} has not run since it was wired in", cure(patient, script))
    if due >= since and ran and ran < due - SLACK_SECONDS:
        return warning(f"{occasion}, and gpuleash's {script} last ran before that, {ago(ran)}", cure(patient, script))
    if ran and ran >= since:
        return ok(f"the {script} last ran {ago(ran)}")
    return ok(f"no job is known to have needed the {script} yet. `gpuleash doctor --prove` submits one")


def cure(patient: Patient, script: str) -> str:
    return (
        f"see that {wiring.KEYS[script]} calls {patient.hook(script)} each time: before any `exit` or `exec`, and "
        "with Slurm's environment, so not through `env -i` or sudo"
    )


def _epilogs_due(patient: Patient, jobs: list[queue.Job], prolog: float | None) -> Iterator[tuple[float, str]]:
    for job in jobs:
        # A job that is cancelled while it waits to run again keeps its nodes, and is said to start as it ends.
        if job.state in queue.ENDED and (job.state != "CANCELLED" or job.start < job.end):
            yield job.end, f"job {job.id} ended on this node {ago(job.end)}"
    sees_all = os.geteuid() == 0 or "jobs" not in patient.value("PrivateData").lower()
    if prolog and sees_all and all(job.state in queue.ENDED for job in jobs):  # The controller may have forgotten it.
        yield prolog, f"a job that began on this node {ago(prolog)} has ended"


def _prologs_due(patient: Patient, jobs: list[queue.Job], step: float) -> Iterator[tuple[float, str]]:
    """Without PrologFlags, a job has a Prolog only on the nodes that its script or one of its steps reaches."""
    always = re.search("alloc|contain|runinjob|x11", patient.value("PrologFlags"), re.IGNORECASE)
    launched = [job for job in jobs if job.state in ("COMPLETED", "TIMEOUT")]
    launched = [job for job in launched if always or job.batch_host == patient.node]
    if around := [job for job in jobs if 0 < job.start <= step and (not job.over or step < job.end + 1)]:
        launched.append(min(around, key=lambda job: job.start))  # The step was of this job, or of a later one.
    for job in launched:
        yield job.start, f"job {job.id} began on this node {ago(job.start)}"


def _last_step() -> float:
    """When the shim last wrote or removed a step's record."""
    with contextlib.suppress(OSError):
        return os.stat(f"{state.ROOT}/steps").st_mtime
    return 0


def wired_since(patient: Patient, script: str, callers: Iterable[Path] = ()) -> float | None:
    """From when slurmd should have been running the script, or else `callers`. None if not, or if that is not known."""
    hook = patient.hook(script)
    changes = [*_changes(patient.patterns_used(script), hook, wiring.MOST_DEPTH), *map(os.path.getctime, callers)]
    if not changes or not patient.hooks_are_current:  # Another release's hooks may keep no notes.
        return None
    loaded = _conf_loaded(patient)
    return loaded and max(loaded, os.path.getctime(hook), *changes)


def _changes(patterns: Iterable[str], hook: Path, depth: int) -> Iterator[float]:
    """When each link and script on the way to the hook last changed."""
    for path in {path for pattern in patterns for path in glob.glob(pattern)}:
        if wiring.reaches([glob.escape(path)], hook):
            yield from (os.lstat(path).st_ctime, os.stat(path).st_ctime)
            if depth:
                named = wiring._named_in(wiring.script_text(Path(os.path.realpath(path))), os.path.dirname(path))
                yield from _changes(named, hook, depth - 1)


def _conf_loaded(patient: Patient) -> float | None:
    """A time by which this slurmd had read slurm.conf as it is now."""
    if not patient.conf or not (started := patient.slurmd_started):
        return None
    edited = max(os.stat(path).st_ctime for path in {patient.conf, *(ln.path for ln in slurmconf.lines(patient.conf))})
    if edited <= started:
        return started
    if Path(patient.conf).resolve().parent.name == "conf-cache":  # A configless slurmd writes it, and then reads it.
        return edited + SLACK_SECONDS
    with contextlib.suppress(programs.ProgramError):
        read = re.match(r"Configuration data as of (\d+)\n", patient.ask("scontrol", "show", "config"))
        if read and int(edited) <= int(read[1]):
            return int(read[1]) + SLACK_SECONDS
    return None
