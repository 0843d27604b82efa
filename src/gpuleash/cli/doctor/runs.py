"""Whether the hooks really run: their own notes, held against the jobs that this node has had since they were wired."""

from __future__ import annotations

import contextlib
import glob
import math
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpuleash.cli.doctor import Finding, Findings, ago, error, ok, queue, warning
from gpuleash.cli.doctor.patient import Patient
from gpuleash.cli.install import wiring
from gpuleash.node import programs, records, slurmconf

SLACK_SECONDS = 2  # The controller has its own clock, and rounds down.


def hooks_ran(patient: Patient) -> Findings:
    # Read before the queue, so that the job behind each is either listed or over.
    prolog, step = records.last_run("prolog"), _last_step()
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
    (due, occasion), ran = latest, records.last_run(script)
    if due >= since and (ran is None or ran < since):
        missed = f"{occasion}, and gpuleash's {script} has not run"
        if _is_conf_read(patient):
            return error(f"{missed} since it was set up", cure(patient, script))
        doubt = "That is no fault if `scontrol reconfigure` came only later. `gpuleash doctor --prove` settles it"
        return warning(f"{missed} since slurm.conf was edited. {doubt}", cure(patient, script))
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
    # The controller may have forgotten the job that this Prolog was for.
    if prolog and _sees_all(patient) and all(job.state in queue.ENDED for job in jobs):
        yield prolog, f"a job that began on this node {ago(prolog)} has ended"


def _prologs_due(patient: Patient, jobs: list[queue.Job], step: float) -> Iterator[tuple[float, str]]:
    """Without PrologFlags, a job has a Prolog only on the nodes that its script or one of its steps reaches."""
    always = re.search("alloc|contain|runinjob|x11", patient.value("PrologFlags"), re.IGNORECASE)
    launched = [job for job in jobs if job.state in ("COMPLETED", "TIMEOUT")]
    launched = [job for job in launched if always or job.batch_host == patient.node]
    earlier = [job for job in jobs if 0 < job.start <= step]
    all_listed = _sees_all(patient) and time.time() - step < (patient.seconds("MinJobAge", 300) or math.inf)
    if all_listed and any(not job.over or step < job.end + 1 for job in earlier):
        launched.append(min(earlier, key=lambda job: job.start))  # The step was of this job, or of a later one.
    for job in launched:
        yield job.start, f"job {job.id} began on this node {ago(job.start)}"


def _sees_all(patient: Patient) -> bool:
    return os.geteuid() == 0 or "jobs" not in patient.value("PrivateData").lower()


def _last_step() -> float:
    """When the plugin last wrote or removed a step's record."""
    with contextlib.suppress(OSError):
        return os.stat(f"{records.ROOT}/steps").st_mtime
    return 0


def site_scripts(patient: Patient, script: str) -> list[str]:
    """The site's own programs that Slurm runs for that key."""
    return wiring.sites_own(patient.patterns_used(script))


def has_run_through_site_script(patient: Patient, script: str) -> bool:
    """Whether the hook has run since the site's scripts and slurm.conf last changed."""
    return bool(site_scripts(patient, script)) and (records.last_run(script) or 0) >= _site_changed(patient, script)


def _site_changed(patient: Patient, script: str) -> float:
    return max(_conf_edited(patient), *map(os.path.getctime, site_scripts(patient, script)))


def wired_since(patient: Patient, script: str, callers: Iterable[Path] = ()) -> float | None:
    """From when slurmd should have been running the script, or else `callers`. None if not, or if that is not known."""
    hook = patient.hook(script)
    changes = [*_changes(patient.patterns_used(script), hook, wiring.MOST_DEPTH), *map(os.path.getctime, callers)]
    if not changes and has_run_through_site_script(patient, script):
        return _site_changed(patient, script)
    if not changes or not patient.hooks_are_current:  # Another release's hooks may keep no notes.
        return None
    if not patient.slurmd_started or not (_is_conf_read(patient) or _may_skip(patient, script)):
        return None
    return max(patient.slurmd_started, _conf_edited(patient), os.path.getctime(hook), *changes)


def _changes(patterns: Iterable[str], hook: Path, depth: int) -> Iterator[float]:
    """When each link and script on the way to the hook last changed."""
    for path in {path for pattern in patterns for path in glob.glob(pattern)}:
        if wiring.reaches([glob.escape(path)], hook):
            yield from (os.lstat(path).st_ctime, os.stat(path).st_ctime)
            if depth:
                named = wiring.named_in(wiring.script_text(Path(os.path.realpath(path))))
                yield from _changes(named, hook, depth - 1)


def _conf_edited(patient: Patient) -> float:
    paths = {line.path for line in slurmconf.lines(patient.conf)} if patient.conf else ()
    return max(map(os.path.getctime, paths), default=0)


def _is_conf_read(patient: Patient) -> bool:
    """Whether slurmd surely has slurm.conf as it is now. Before 23.11, a reconfigure leaves no trace of its time."""
    cached = Path(patient.conf or "").resolve().parent.name == "conf-cache"  # A configless slurmd writes its own.
    return cached or _conf_edited(patient) <= (patient.slurmd_started or 0)


def _may_skip(patient: Patient, script: str) -> bool:
    """Whether the controller has this node's lines, and they put a script of the site's in front of the hook."""
    with contextlib.suppress(programs.ProgramError):
        in_force, used = patient.patterns_in_force(script), patient.patterns_used(script)
        named = {Path(path).resolve() for pattern in used for path in glob.glob(pattern)}
        return set(used) <= set(in_force) and patient.hook(script) not in named
    return False
