"""Whether the settings are good, and agree with Slurm's."""

from __future__ import annotations

import grp
import os
import pwd
import re
import stat
from pathlib import Path

from gpuleash import settings
from gpuleash.cli.doctor import RECONFIGURE, Findings, error, is_full, ok, tighten, warning
from gpuleash.cli.doctor.patient import Patient
from gpuleash.hooks import sweep
from gpuleash.model import is_ordinary
from gpuleash.node import accounts, deadline, settings_file, trust

UNLIMITED = 65534  # And above. It is Slurm's default for the scripts' timeouts.
MODES = {
    "audit": ". Nothing is ended, and `gpuleash report` shows what would be",
    "warn": ". Nothing is ended, and each job's output says what would be",
}
INTERPRETER = re.compile(
    r"(python|platform-python|pypy|perl|ruby|node|nodejs|deno|bun|java|julia|R|lua|luajit|php|tclsh|dotnet|mono"
    r"|sh|bash|dash|zsh|ksh|csh|tcsh|fish|busybox)(-?\d[\d.]*[a-z]?)?"
)
OWN_OUTPUT = ("/proc/self/", "/proc/thread-self/", "/dev/fd/", "/dev/stdout", "/dev/stderr")
OWN_USER = "run it as a user of its own, and name that user in ExemptUsers"


def the_file(patient: Patient) -> Findings:
    """Its only error is a file that the commands refuse."""
    try:
        chosen = patient.load_settings()
    except settings.SettingsError as failure:
        hidden = os.geteuid() != 0 and not os.access(settings_file.path(), os.R_OK)
        fix = "run doctor as root" if hidden else "correct the file as that says. Until then, the hooks end nothing"
        yield (warning if hidden else error)(str(failure), fix)
        return
    every = [chosen, *chosen.partitions.values()]
    source = (
        settings_file.path()
        if os.path.exists(settings_file.path())
        else f"the defaults, as there is no {settings_file.path()}"
    )
    if all(each.mode == "off" for each in every):
        yield warning("Mode=off, so gpuleash does nothing", f"set Mode=audit, warn or enforce in {source}")
    else:
        yield ok(f"Mode={chosen.mode}, by {source}{MODES.get(chosen.mode, '')}")
    yield from _partitions(patient, chosen)
    if not chosen.drain:
        yield ok("Drain=no, so a holder that outlives SIGKILL is only reported")
    stray = patient.beside_conf("gpuleash.conf")
    if patient.conf and os.path.exists(stray) and os.path.realpath(stray) != os.path.realpath(settings_file.path()):
        yield warning(f"{stray} is never read", f"move it to {settings_file.path()}")
    for entry in dict.fromkeys(entry for each in every for entry in each.exempt_users):
        yield from _exempt_user(entry)
    for program in dict.fromkeys(program for each in every for program in each.exempt_programs):
        yield from _exempt_program(program)
    yield from _log(chosen.log_file)
    if chosen.metrics_file:
        yield from _room("MetricsFile", chosen.metrics_file)


def _partitions(patient: Patient, chosen: settings.Settings) -> Findings:
    for name, own in chosen.partitions.items():
        if patient.conf and name not in patient.values.get("partitionname", []):
            fix = "correct the name, unless `scontrol create` makes that partition"
            yield warning(f"the settings have PartitionName={name}, and {patient.conf} has no such partition", fix)
        elif own.mode != chosen.mode:
            yield ok(f"Mode={own.mode} in partition {name}")


def _exempt_user(entry: str) -> Findings:
    kind, look_up = ("group", grp.getgrnam) if entry.startswith("@") else ("user", pwd.getpwnam)
    try:
        entry.removeprefix("@").isdecimal() or look_up(entry.removeprefix("@"))
    except (KeyError, ValueError):
        fix = "correct it" + ", or give a uid" * (kind == "user")
        yield warning(f"ExemptUsers names '{entry}', and this node knows no such {kind}", fix)


def _exempt_program(path: str) -> Findings:
    real = Path(os.path.realpath(path))
    if not os.path.isfile(real):
        yield warning(f"ExemptPrograms names {path}, which is not a file on this node", "correct the path")
    elif _is_script(real):
        message = f"ExemptPrograms names {path}, a script. The kernel knows a script only by its interpreter"
        yield warning(message, OWN_USER)
    elif any(INTERPRETER.fullmatch(name) for name in (real.name, os.path.basename(path))) and not _is_private(real):
        yield warning(
            f"ExemptPrograms names {path}, {f'which leads to {real}, ' * (str(real) != path)}an interpreter that "
            "others share. That exempts everything that it runs on this node, and all their descendants",
            f"give the program its own copy of the interpreter, as `python3 -m venv --copies` does. Or {OWN_USER}",
        )


def _is_script(path: Path) -> bool:
    if not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(2) == b"#!"


def _is_private(interpreter: Path) -> bool:
    """Whether the file itself is in a venv, or in a conda environment other than the base, which has condabin."""
    top = interpreter.parent.parent
    return (top / "pyvenv.cfg").exists() or ((top / "conda-meta").exists() and not (top / "condabin").exists())


def _log(path: str) -> Findings:
    other = "name a plain file or a pipe in LogFile. A pod's output is /proc/1/fd/1"
    if path.startswith(OWN_OUTPUT):
        yield warning(f"LogFile={path} is each hook's own output, so nothing is logged", other)
    elif Path(path).is_fifo():
        users = is_ordinary(os.stat(path).st_uid, accounts.uid_min())
        if weak := trust.weak_point(path) or (path if users else None):
            yield warning(f"a user can write to {weak}, so nothing is logged", tighten(weak))
    else:
        yield from _room("LogFile", path)
        info = os.lstat(path) if os.path.lexists(path) else None
        if info and (not stat.S_ISREG(info.st_mode) or info.st_nlink > 1):
            yield warning(f"{path} is neither a pipe nor a plain file with one name, so nothing is logged", other)
        elif info and trust.writable_by_users(info):
            yield warning(f"a user can write to {path}, so nothing is logged", tighten(path))


def _room(key: str, path: str) -> Findings:
    directory = os.path.dirname(path)
    if not os.path.isdir(directory):
        yield warning(f"{key} is in {directory}, which does not exist", f"mkdir -p {directory}")
    elif os.statvfs(directory).f_flag & os.ST_RDONLY or is_full(directory):
        yield warning(f"{key} is in {directory}, which is full or read-only", f"make room, or change {key}")


def timeouts(patient: Patient) -> Findings:
    if not patient.conf or not (chosen := patient.settings):
        return
    yield from _timeouts(patient, chosen, "")
    for name, own in chosen.partitions.items():
        if _timing(own) != _timing(chosen) and own.mode != "off":
            yield from _timeouts(patient, own, f" in partition {name}")


def _timing(chosen: settings.Settings) -> tuple[float, float, bool]:
    return chosen.grace_seconds, chosen.kill_wait_seconds, chosen.mode == "enforce"


def _timeouts(patient: Patient, chosen: settings.Settings, where: str) -> Findings:
    grace, kill_wait = chosen.grace_seconds, patient.kill_wait
    if grace < kill_wait:
        yield warning(
            f"GraceSeconds={grace:g}{where} is below Slurm's KillWait={kill_wait}, so a trainer that saves after its "
            "wrapper has died gets less time than Slurm promises",
            f"take GraceSeconds out of {settings_file.path()}, or set it to {kill_wait}",
        )
    else:
        yield ok(f"GraceSeconds={grace:g}{where} gives a leftover at least Slurm's KillWait={kill_wait}")
    waits = grace + chosen.kill_wait_seconds
    longest = deadline.FIRST_SECONDS + waits + sweep.SPARE_SECONDS
    own_keys = ("PrologTimeout", "EpilogTimeout")
    for key in dict.fromkeys(key if patient.value(key) else "PrologEpilogTimeout" for key in own_keys):
        limit = patient.seconds(key, UNLIMITED)
        fix = f"set {key}={longest + 1:.0f} or more, {RECONFIGURE}. Or lower GraceSeconds and KillWaitSeconds"
        if limit <= waits:
            yield (error if chosen.mode == "enforce" else warning)(
                f"{key}={limit} is within GraceSeconds + KillWaitSeconds, {waits:g} s{where}. In enforce mode Slurm "
                "would kill a hook that is waiting, and drain the node",
                fix,
            )
        elif limit <= longest:
            message = f"{key}={limit} is within the {longest:g} s that a hook may take{where} on a faulty node"
            yield warning(message, fix)
