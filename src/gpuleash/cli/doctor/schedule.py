"""Whether anything runs `gpuleash health` from time to time."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from pathlib import Path

from gpuleash.cli.doctor import RECONFIGURE, Findings, ok, warning
from gpuleash.cli.doctor.patient import Patient
from gpuleash.cli.install import layout, wiring

UNIT_DIRECTORIES = [f"/{top}/systemd/system" for top in ("etc", "run", "usr/local/lib", "usr/lib", "lib")]
CRONTABS = ("/etc/crontab", "/etc/cron.d/*", "/etc/cron.hourly/*", "/var/spool/cron/root", "/var/spool/cron/*/root")
RUNS_HEALTH = re.compile(r"^[^#\n]*gpuleash[\"']?[ /]+health\b", re.MULTILINE)


def health(patient: Patient) -> Findings:
    script, patterns = patient.prefix / layout.HOOKS / "health", patient.patterns("health")[-1:]
    callers = wiring.scripts_reached(patterns)
    if any(caller.name == "nhc" for caller in callers):
        callers += map(Path, glob.glob("/etc/nhc/*.conf"))
    by_slurm = wiring.reaches(patterns, script) or any(RUNS_HEALTH.search(_text(caller)) for caller in callers)
    interval = patient.value("HealthCheckInterval", "0")
    crontabs = (path for pattern in CRONTABS for path in sorted(glob.glob(pattern)))
    if by_slurm and interval.strip("0"):
        yield ok(f"HealthCheckProgram runs `gpuleash health` every {interval} s")
    elif scheduler := _timer() or next((path for path in crontabs if RUNS_HEALTH.search(_text(Path(path)))), None):
        yield ok(f"{scheduler} runs `gpuleash health`")
    elif by_slurm:
        yield warning(
            "HealthCheckInterval is 0, so `gpuleash health` runs only when slurmd starts",
            f"add HealthCheckInterval=300 to {patient.conf}, {RECONFIGURE}",
        )
    else:
        add = f"call {script} from {patterns[0]}" if patterns else f"add HealthCheckProgram={script} to slurm.conf"
        yield warning(
            "nothing schedules `gpuleash health`, so nothing lifts a drain or cleans up after a lost Epilog",
            f"{add}, with HealthCheckInterval=300. Or run `gpuleash health` from a systemd timer or from cron",
        )


def _timer() -> str | None:
    """An enabled systemd timer whose service runs `health`."""
    for directory in UNIT_DIRECTORIES:
        for link in sorted(Path(directory).glob("*.wants/*.timer")):
            unit = re.search(r"^Unit=(\S+)", _text(link), re.MULTILINE)
            files = (Path(place, unit[1] if unit else f"{link.stem}.service") for place in UNIT_DIRECTORIES)
            if RUNS_HEALTH.search(_text(next(filter(os.path.lexists, files), Path(os.devnull)))):
                return link.name
    return None


def _text(path: Path) -> str:
    with contextlib.suppress(OSError), path.open(errors="replace") as file:
        return file.read(wiring.MOST_SCRIPT_BYTES)
    return ""
