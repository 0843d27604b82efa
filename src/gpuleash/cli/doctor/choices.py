"""Whether the settings are good, and agree with Slurm's."""

from __future__ import annotations

import os
import pwd
import stat

from gpuleash import settings, sweep
from gpuleash.cli.doctor import RECONFIGURE, Findings, error, ok, tighten, warning
from gpuleash.cli.doctor.patient import Patient
from gpuleash.node import deadline, trust

DEFAULT_KILL_WAIT = 30
UNLIMITED = 65534  # And above. It is Slurm's default for the scripts' timeouts.


def settings_file(patient: Patient) -> Findings:
    """Its only error is a file that the commands refuse."""
    try:
        chosen = settings.load()
    except settings.SettingsError as failure:
        hidden = os.geteuid() != 0 and not os.access(settings.PATH, os.R_OK)
        fix = "run doctor as root" if hidden else "correct the file as that says. Until then, the hooks end nothing"
        yield (warning if hidden else error)(str(failure), fix)
        return
    source = settings.PATH if os.path.exists(settings.PATH) else f"the defaults, as there is no {settings.PATH}"
    if chosen.mode == "off":
        yield warning("Mode=off, so gpuleash does nothing", f"set Mode=enforce or Mode=audit in {settings.PATH}")
    else:
        audit = ". Nothing is ended, and `gpuleash report` shows what would be" * (chosen.mode == "audit")
        yield ok(f"Mode={chosen.mode}, by {source}{audit}")
    stray = patient.beside_conf("gpuleash.conf")
    if patient.conf and os.path.exists(stray) and os.path.realpath(stray) != os.path.realpath(settings.PATH):
        yield warning(f"{stray} is never read", f"move it to {settings.PATH}")
    for name in chosen.exempt_users:
        try:
            name.isdecimal() or pwd.getpwnam(name)
        except (KeyError, ValueError):
            yield warning(f"ExemptUsers names '{name}', and this node knows no such user", "correct it, or give a uid")
    for program in chosen.exempt_programs:
        yield from _exempt_program(program)
    for key, path in (("LogFile", chosen.log_file), ("MetricsFile", chosen.metrics_file)):
        yield from _writable(key, path) if path else ()


def _exempt_program(path: str) -> Findings:
    if not os.path.isfile(path):
        yield warning(f"ExemptPrograms names {path}, which is not a file on this node", "correct the path")
    elif os.access(path, os.R_OK):
        with open(path, "rb") as file:
            if file.read(2) == b"#!":
                yield warning(
                    f"ExemptPrograms names {path}, a script. The kernel knows a script only by its interpreter",
                    "run it as a user of its own, and name that user in ExemptUsers",
                )


def _writable(key: str, path: str) -> Findings:
    directory = os.path.dirname(path)
    info = os.lstat(path) if os.path.lexists(path) else None
    if not os.path.isdir(directory):
        yield warning(f"{key} is in {directory}, which does not exist", f"mkdir -p {directory}")
    elif (disk := os.statvfs(directory)).f_flag & os.ST_RDONLY or (disk.f_blocks and not disk.f_bfree):
        yield warning(f"{key} is in {directory}, which is full or read-only", f"make room, or change {key}")
    elif key == "LogFile" and info and (not stat.S_ISREG(info.st_mode) or info.st_nlink > 1):
        yield warning(f"{path} is not a plain file with one name, so nothing is logged", "name a plain file in LogFile")
    elif key == "LogFile" and info and trust.writable_by_users(info):
        yield warning(f"a user can write to {path}, so nothing is logged", tighten(path))


def timeouts(patient: Patient) -> Findings:
    if not patient.conf or not (chosen := patient.settings):
        return
    grace, kill_wait = chosen.grace_seconds, _seconds(patient.value("KillWait"), DEFAULT_KILL_WAIT)
    if grace < kill_wait:
        yield warning(
            f"GraceSeconds={grace:g} is below Slurm's KillWait={kill_wait}, so a trainer that saves after its wrapper "
            "has died gets less time than Slurm promises",
            f"set GraceSeconds={kill_wait} in {settings.PATH}",
        )
    else:
        yield ok(f"GraceSeconds={grace:g} gives a leftover at least Slurm's KillWait={kill_wait}")
    waits = grace + chosen.kill_wait_seconds
    longest = deadline.FIRST_SECONDS + waits + sweep.SPARE_SECONDS
    own_keys = ("PrologTimeout", "EpilogTimeout")
    for key in dict.fromkeys(key if patient.value(key) else "PrologEpilogTimeout" for key in own_keys):
        limit = _seconds(patient.value(key), UNLIMITED)
        fix = f"set {key}={longest + 1:.0f} or more, {RECONFIGURE}. Or lower GraceSeconds and KillWaitSeconds"
        if limit <= waits:
            yield (error if chosen.mode == "enforce" else warning)(
                f"{key}={limit} is within GraceSeconds + KillWaitSeconds, {waits:g} s. In enforce mode Slurm would "
                "kill a hook that is waiting, and drain the node",
                fix,
            )
        elif limit <= longest:
            yield warning(f"{key}={limit} is within the {longest:g} s that a hook may take on a faulty node", fix)


def _seconds(value: str, default: int) -> int:
    return int(value) if value.isdecimal() else default
