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
RUNS_HEALTH = re.compile(r"^[^#\n]*gpuleash[\"']?[ /]+health\b", re.MULTILINE)


def health(patient: Patient) -> Findings:
    script, patterns = patient.hook("health"), patient.patterns_used("health")
    callers = wiring.scripts_reached(patterns)
    if any(caller.name == "nhc" for caller in callers):
        callers += map(Path, glob.glob("/etc/nhc/*.conf"))
    callers = [caller for caller in callers if caller == script or RUNS_HEALTH.search(_text(caller))]
    interval, ran = patient.seconds("HealthCheckInterval", 0), records.last_run("health") or 0
    crontabs = (Path(path) for pattern in CRONTABS for path in sorted(glob.glob(pattern)))
    timer, crontab = _timer(), next((path for path in crontabs if RUNS_HEALTH.search(_text(path))), None)
    add = f"call {script} from {patterns[0]}" if patterns else f"add HealthCheckProgram={script} to slurm.conf"
    add += ", with HealthCheckInterval=300"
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
    elif ran > max(time.time() - LATELY_SECONDS, _slurms_last_chance(patient)):  # Such as a loop in a pod.
        yield ok(f"`gpuleash health` last ran {ago(ran)}. Doctor cannot tell what runs it")
    elif callers:
        yield warning(
            "HealthCheckInterval is 0, so `gpuleash health` runs only when slurmd starts",
            f"add HealthCheckInterval=300 to {patient.conf}, {RECONFIGURE}",
        )
    elif timer or crontab:
        what, daemon = (timer.name, "systemd") if timer else (crontab, "cron")
        yield warning(f"{what} would run `gpuleash health`, but {daemon} does not run on this node", add)
    else:
        yield warning(
            "nothing schedules `gpuleash health`, so nothing lifts a drain or cleans up after a lost Epilog",
            f"{add}. Or run `gpuleash health` from a systemd timer or from cron",
        )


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


def _slurms_last_chance(patient: Patient) -> float:
    """slurmd runs HealthCheckProgram once as it starts, and may have had one until slurm.conf was edited."""
    started = (patient.slurmd_started or 0) + SLACK_SECONDS if patient.patterns("health") else 0
    return max(started, os.stat(patient.conf).st_ctime if patient.conf else 0)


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
