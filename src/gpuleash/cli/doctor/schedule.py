"""Whether anything runs `gpuleash health` from time to time."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import time
from pathlib import Path

from gpuleash.cli.doctor import RECONFIGURE, Finding, Findings, ago, ok, runs, warning
from gpuleash.cli.doctor.patient import Patient
from gpuleash.cli.install import wiring
from gpuleash.node import proc, records

UNIT_DIRECTORIES = [f"/{top}/systemd/system" for top in ("etc", "run", "usr/local/lib", "usr/lib", "lib")]
CRONTABS = ("/etc/crontab", "/etc/cron.d/*", "/etc/cron.hourly/*", "/var/spool/cron/root", "/var/spool/cron/*/root")
SYSTEMD_RUNS = "/run/systemd/system"  # What sd_booted(3) looks for.
CRONS = ("cron", "crond", "fcron")
SLACK_SECONDS = 10
LATELY_SECONDS = 1800
OVERDUE_SECONDS = 2 * 3600  # For a timer or cron, whose period is not read.
TIMER = "gpuleash-health.timer"
NEED = "Without it, nothing lifts a drain or cleans up after an Epilog that did not run"
RUNS_HEALTH = re.compile(r"^[^#\n]*gpuleash[\"']?[ /]+health\b", re.MULTILINE)


def health(patient: Patient) -> Findings:
    script, patterns = patient.hook("health"), patient.patterns_used("health")
    reached = wiring.scripts_reached(patterns)
    callers = [caller for caller in reached if caller == script or RUNS_HEALTH.search(_text(caller))]
    interval, ran = patient.seconds("HealthCheckInterval", 0), records.last_run("health") or 0
    crontabs = (Path(path) for pattern in CRONTABS for path in sorted(glob.glob(pattern)))
    timer, crontab = _timer(), next((path for path in crontabs if RUNS_HEALTH.search(_text(path))), None)
    add = f"add HealthCheckProgram={script} and HealthCheckInterval=300 to slurm.conf, {RECONFIGURE}"
    if sites := runs.site_scripts(patient, "health"):
        add = f"keep {sites[0]} as HealthCheckProgram, and {beside_another_program()}"
    if callers and interval:
        always = re.fullmatch("(any|cycle|,)*", patient.value("HealthCheckNodeState"), re.IGNORECASE)
        since = runs.wired_since(patient, "health", callers) if always else None
        claim = f"HealthCheckProgram runs `gpuleash health` every {interval} s"
        yield _unless_overdue(claim, since, 2 * interval + SLACK_SECONDS, runs.cure(patient, "health"))
    elif timer and os.path.isdir(SYSTEMD_RUNS):
        yield _by_daemon(patient, timer, timer.name, f"see `systemctl status {timer.name}`, and start it")
    elif crontab and _cron_runs():
        yield _by_daemon(
            patient, crontab, str(crontab), "see what cron's log says, and name gpuleash by its whole path"
        )
    elif ran > max(time.time() - LATELY_SECONDS, _conf_edited(patient)):  # Such as NHC, or a loop in a pod.
        yield ok(f"`gpuleash health` last ran {ago(ran)}. Doctor cannot tell what runs it")
    elif callers:
        yield warning(
            "HealthCheckInterval is 0, so Slurm never runs `gpuleash health`",
            f"add HealthCheckInterval=300 to {patient.conf}, {RECONFIGURE}",
        )
    elif timer or crontab:
        what, daemon = (timer.name, "systemd") if timer else (crontab, "cron")
        other = "cron" if timer else TIMER
        fix = f"start {daemon}, or run `gpuleash health` from {other} or from a loop" if sites else add
        yield warning(f"{what} would run `gpuleash health`, but {daemon} does not run on this node", fix)
    elif sites and interval:
        yield warning(f"not sure whether {sites[0]} runs `gpuleash health`, which has not run lately. {NEED}", add)
    else:
        yield warning(f"nothing schedules `gpuleash health`. {NEED}", add)


def beside_another_program() -> str:
    """How to run `health` beside NHC. Slurm allows its one HealthCheckProgram 60 seconds, and it may need most."""
    if not os.path.isdir(SYSTEMD_RUNS):
        return "run `gpuleash health` every five minutes from cron, or from a pod's entry point"
    enable = f"systemctl enable --now {TIMER}"
    if not any(os.path.exists(f"{directory}/{TIMER}") for directory in UNIT_DIRECTORIES):
        enable = f"copy packaging/systemd/gpuleash-health.* from the source to /etc/systemd/system, then {enable}"
    return f"run `gpuleash health` from its timer: {enable}"


def _unless_overdue(claim: str, since: float | None, seconds: float, fix: str) -> Finding:
    ran = records.last_run("health")
    if since and time.time() - max(since, ran or 0) > seconds:
        return warning(f"on paper {claim}, but it {f'last ran {ago(ran)}' if ran else 'has not run'}", fix)
    return ok(f"{claim}. It last ran {ago(ran)}" if ran else claim)


def _by_daemon(patient: Patient, file: Path, name: str, fix: str) -> Finding:
    since = None
    if patient.slurmd_started and patient.hooks_are_current:
        since = max(patient.slurmd_started, file.lstat().st_ctime, patient.hook("health").stat().st_ctime)
    return _unless_overdue(f"{name} runs `gpuleash health`", since, OVERDUE_SECONDS, fix)


def _conf_edited(patient: Patient) -> float:
    """Until then, slurm.conf may have had a HealthCheckProgram."""
    return os.stat(patient.conf).st_ctime if patient.conf else 0


def _cron_runs() -> bool:
    """Where root's processes are hidden, it may."""
    for pid in proc.pids():
        with contextlib.suppress(OSError):
            if (process := proc.process(pid)) and process.uid == 0 and process.name in CRONS:
                return True
    return not os.access("/proc/1/status", os.R_OK)


def _timer() -> Path | None:
    """The link that enables a systemd timer whose service runs `health`."""
    for directory in UNIT_DIRECTORIES:
        for link in sorted(Path(directory).glob("*.wants/*.timer")):
            unit = re.search(r"^Unit=(\S+)", _text(link), re.MULTILINE)
            files = (Path(place, unit[1] if unit else f"{link.stem}.service") for place in UNIT_DIRECTORIES)
            if RUNS_HEALTH.search(_text(next(filter(os.path.lexists, files), Path(os.devnull)))):
                return link
    return None


def _text(path: Path) -> str:
    with contextlib.suppress(OSError), path.open(errors="replace") as file:
        return file.read(wiring.MOST_SCRIPT_BYTES)
    return ""
