"""Whether there are settings, and whether what they name exists."""

from __future__ import annotations

import grp
import os
import pwd
import re
import stat
from pathlib import Path

from gpuleash import hostlist, settings
from gpuleash.cli.doctor import Findings, error, is_full, ok, tighten, warning
from gpuleash.cli.doctor.node_setup import NodeSetup
from gpuleash.cli.install import first_settings
from gpuleash.model import is_ordinary
from gpuleash.node import accounts, settings_file, slurmconf, trust

INTERPRETER = re.compile(
    r"(python|platform-python|pypy|perl|ruby|node|nodejs|deno|bun|java|julia|R|lua|luajit|php|tclsh|dotnet|mono"
    r"|sh|bash|dash|zsh|ksh|csh|tcsh|fish|busybox)(-?\d[\d.]*[a-z]?)?"
)
OWN_OUTPUT = ("/proc/self/", "/proc/thread-self/", "/dev/fd/", "/dev/stdout", "/dev/stderr")


def the_file(setup: NodeSetup) -> Findings:
    """Its only error is a file that the commands refuse."""
    try:
        chosen = setup.load_settings()
    except settings.SettingsError as failure:
        hidden = os.geteuid() != 0 and not all(os.access(place, os.R_OK) for place in setup.settings_files)
        fix = "run doctor as root" if hidden else "correct the file as that says. Until then, the hooks end nothing"
        yield (warning if hidden else error)(str(failure), fix)
        return
    every = [chosen, *chosen.partitions.values()]
    place = settings_file.path_of_mode(str(setup.prefix), setup.node) or setup.settings_path
    if not setup.settings_files:
        yield warning(
            "there is no settings file, so gpuleash enforces: it ends the GPU processes that jobs leave behind",
            f"to start in audit mode, which only logs, run `{setup.install_command} --mode audit`. "
            f"To go on enforcing, write Mode=enforce to {place}",
        )
    elif chosen.is_off:
        yield warning("Mode=off, so gpuleash does nothing", f"set Mode=audit, warn or enforce in {place}")
    else:
        yield ok(first_settings.in_words(chosen.mode, place))
    if setup.settings_files[1:]:
        yield ok(f"each setting comes from the first of these that has it: {', '.join(setup.settings_files)}")
    yield from _partitions(setup, chosen)
    yield from _nodes(setup, chosen)
    if not chosen.drain:
        yield ok("Drain=no, so a GPU holder that outlives SIGKILL is only reported")
    for entry in dict.fromkeys(entry for each in every for entry in each.exempt_users):
        yield from _exempt_user(entry)
    for program in dict.fromkeys(program for each in every for program in each.exempt_programs):
        yield from _exempt_program(program)
    yield from _log(chosen.log_file)
    if chosen.metrics_file:
        yield from _room("MetricsFile", chosen.metrics_file)


def _partitions(setup: NodeSetup, chosen: settings.Settings) -> Findings:
    for name, own in chosen.partitions.items():
        if setup.conf and name not in setup.values.get("partitionname", []):
            fix = "correct the name, unless `scontrol create` makes that partition"
            yield warning(f"the settings have PartitionName={name}, and {setup.conf} has no such partition", fix)
        elif own.mode != chosen.mode:
            yield ok(f"Mode={own.mode} in partition {name}")


def _nodes(setup: NodeSetup, chosen: settings.Settings) -> Findings:
    if not chosen.hostlists or not setup.conf:
        return
    known = [setup.node, *(node for names in setup.values.get("nodename", []) for node in slurmconf.expand(names))]
    for names in chosen.hostlists:
        if not any(hostlist.contains(names, node) for node in known):
            fix = "give the name as sinfo shows it, unless those are dynamic nodes"
            yield warning(f"the settings have NodeName={names}, and {setup.conf} has no such node", fix)


def _exempt_user(entry: str) -> Findings:
    kind, look_up = ("group", grp.getgrnam) if entry.startswith("@") else ("user", pwd.getpwnam)
    try:
        entry.removeprefix("@").isdecimal() or look_up(entry.removeprefix("@"))
    except (KeyError, ValueError):
        fix = "correct it, or give a uid" if kind == "user" else "correct it"
        yield warning(f"ExemptUsers names '{entry}', and this node knows no such {kind}", fix)


def _exempt_program(path: str) -> Findings:
    real = Path(os.path.realpath(path))
    if not os.path.isfile(real):
        yield warning(f"ExemptPrograms names {path}, which is not a file on this node", "correct the path")
    elif any(INTERPRETER.fullmatch(name) for name in (real.name, os.path.basename(path))) and not _is_private(real):
        named = path if str(real) == path else f"{path}, which leads to {real}"
        yield warning(
            f"ExemptPrograms names {named}, an interpreter that others share. "
            "That exempts everything that it runs on this node, and all their descendants",
            "name the service's script instead, or run it as a user of its own and name that user in ExemptUsers",
        )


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
    if literal := re.search(r"%[hN]|\$\{?\w+\}?", path):
        yield warning(f"{key} has {literal[0]}, which gpuleash does not replace", "use %n for the node's name")
    elif not os.path.isdir(directory):
        yield warning(f"{key} is in {directory}, which does not exist", f"mkdir -p {directory}")
    elif os.statvfs(directory).f_flag & os.ST_RDONLY or is_full(directory):
        yield warning(f"{key} is in {directory}, which is full or read-only", f"make room, or change {key}")
