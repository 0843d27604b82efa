"""Whether slurm.conf is there, and leads to the prolog and epilog scripts."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from pathlib import Path

from gpuleash.cli.doctor import PROVE, RECONFIGURE, Findings, error, ok, runs, schedule, tighten, warning
from gpuleash.cli.doctor.patient import SEVERAL_LINES_FROM, Patient
from gpuleash.cli.install import layout, wiring
from gpuleash.node import programs, slurmconf, trust

LINK_NAME = "zz-gpuleash"  # Slurm runs a glob's matches in reverse order, so this one comes first.


def slurm(patient: Patient) -> Findings:
    if (typed := os.environ.get("SLURM_CONF")) and not os.path.isfile(typed):
        yield error(f"SLURM_CONF names {typed}, which is not a file", "correct SLURM_CONF, or unset it")
    if not patient.conf:
        yield error(
            f"no slurm.conf was found in {', '.join(slurmconf.PLACES)}",
            "run doctor on a compute node, or set SLURM_CONF. A configless node has the file only once slurmd runs",
        )
        return
    kind = patient.value("ProctrackType", "proctrack/cgroup")
    yield ok(f"Slurm {patient.slurm_release or 'of an unknown release'}, with {patient.conf}")
    if kind.endswith("linuxproc"):
        yield ok(f"ProctrackType is {kind}, under which processes can outlive their jobs. gpuleash finds those")
    elif patient.has_cgroups:
        yield from _gains_beside_cgroups(patient)
    else:
        yield warning(
            f"ProctrackType is {kind}, which gpuleash is not made for",
            "set ProctrackType=proctrack/cgroup if you can, or else proctrack/linuxproc, and restart the daemons",
        )


def _gains_beside_cgroups(patient: Patient) -> Findings:
    yield ok("ProctrackType is proctrack/cgroup, so Slurm itself ends what a step leaves, even with GPULEASH=job")
    yield ok(
        "beside cgroups, gpuleash can free the GPU of a dead rank while its step runs, end GPU holders that came "
        "over ssh and that pam_slurm_adopt did not catch, and prove that GPU memory was released"
    )
    chosen = patient.settings
    if chosen and (chosen.reap_at not in ("rank", "parent") or chosen.unowned == "report"):
        yield ok(f"for dead ranks and ssh, put the two lines ReapAt=rank and Unowned=adopt in {patient.settings_path}")


def hooks(patient: Patient) -> Findings:
    if not patient.conf:
        return
    for script in ("prolog", "epilog"):
        yield from runnable(patient, script)
        yield from _wired(patient, script)
    for script in layout.SCRIPTS:
        yield from _displaced(patient, script)
    yield from runs.hooks_ran(patient)
    if others := [str(prefix) for prefix in patient.prefixes if prefix != patient.prefix]:
        yield warning(
            f"Slurm's files lead to gpuleash under {', '.join(others)} as well as under {patient.prefix}",
            "use one installation in slurm.conf and plugstack.conf, and uninstall the other",
        )


def in_force(patient: Patient) -> Findings:
    if not patient.conf:
        return
    try:
        stale = [
            wiring.KEYS[script]
            for script in layout.SCRIPTS
            if not _reaching(patient, patient.patterns_in_force(script), script)
            and _reaching(patient, patient.patterns_used(script), script)
        ]
    except programs.ProgramError as failure:
        yield warning(
            f"the controller cannot be asked, so processes of jobs that may still run are left alone: {failure}",
            "check that `scontrol show config` works on this node",
        )
        return
    if stale:
        yield warning(
            f"{patient.conf} has gpuleash in {' and '.join(stale)}, but the controller's settings do not",
            f"put the same slurm.conf on the controller, {RECONFIGURE}",
        )
    else:
        yield ok("the controller answers")


def _reaching(patient: Patient, patterns: list[str], script: str) -> str | None:
    """The first pattern that leads to the script."""
    return next((one for one in patterns if wiring.reaches([one], patient.hook(script))), None)


def runnable(patient: Patient, script: str) -> Findings:
    key = wiring.KEYS[script]
    for pattern in patient.patterns_used(script):
        if not (matches := glob.glob(pattern)):
            yield error(
                f"{key}={pattern} matches no file, so Slurm drains the node at the next job",
                patient.install_command if "gpuleash" in pattern else f"correct {key}, {RECONFIGURE}",
            )
        for path in matches:
            if not os.path.isfile(path) or not os.stat(path).st_mode & 0o111:
                yield error(
                    f"{key} names {path}, which is not an executable file, so Slurm drains the node at the next job",
                    f"chmod +x {path}" if os.path.isfile(path) else f"take {path} away, or narrow {key}",
                )


def _wired(patient: Patient, script: str) -> Findings:
    key, patterns, path = wiring.KEYS[script], patient.patterns_used(script), patient.hook(script)
    other = "epilog" if script == "prolog" else "prolog"
    sites = [found for found in wiring.scripts_reached(patterns) if found.parent.name != layout.HOOKS.name]
    calls = {found: wiring.script_text(found) for found in sites if found.name not in ("prolog.py", "epilog.py")}
    if pattern := _reaching(patient, patterns, script):
        direct = os.path.realpath(pattern) == str(path)
        yield ok(f"{key} is {pattern}" if direct else f"{key}={pattern} leads to {path}")
        for weak in filter(None, map(trust.weak_point, () if pattern == str(path) else glob.glob(pattern))):
            yield error(f"slurmd runs {key} as root, and a user can write to {weak}", tighten(weak))
    elif copy := next((found for found, text in calls.items() if re.search(rf"leash/\w+/{script}\.py", text)), None):
        yield warning(f"{copy} is a copy of {path}, and an upgrade will break it", f"ln -sf {path} {copy}")
    elif _reaching(patient, patient.patterns(script), script):
        yield error(
            f"{key} is set more than once, and before Slurm {SEVERAL_LINES_FROM} only the last line counts",
            f"keep the last line alone, and call {path} from {patterns[0]}",
        )
    elif runs.has_run_through_site_script(patient, script):
        yield ok(f"{key}={patterns[-1]} has run {path}")
    elif runs.site_scripts(patient, script):
        yield warning(
            f"not sure whether {key}={patterns[-1]} runs {path}",
            f"{PROVE}. If that finds that it does not, {_way_in(patient, script)}",
        )
    elif _reaching(patient, patterns, other):
        yield error(f"{key} leads to gpuleash's {other}, not to its {script}", f"use {path} there, {RECONFIGURE}")
    else:
        yield error(f"{key} does not lead to {path}", _way_in(patient, script))


def _way_in(patient: Patient, script: str) -> str:
    """The manual's way to add the script to what the site has."""
    key, patterns, path = wiring.KEYS[script], patient.patterns_used(script), patient.hook(script)
    for directory, names in map(os.path.split, patterns):
        link = names.replace("*", LINK_NAME, 1)
        if "*" in names and fnmatch.fnmatch(link, names) and not glob.has_magic(directory + link):
            return f"ln -s {path} {directory}/{link}"
    if not patterns:
        return f"add {key}={path} to {patient.conf}, {RECONFIGURE}"
    if (patient.slurm_release or "") >= SEVERAL_LINES_FROM:
        return f"add {key}={path} to {patient.conf}, above the site's own, {RECONFIGURE}"
    return f"call {path} at the start of {patterns[-1]}"


def _displaced(patient: Patient, script: str) -> Findings:
    """A site's own line that Slurm ignores, because gpuleash's comes after it."""
    key, used = wiring.KEYS[script], patient.patterns_used(script)
    if not _reaching(patient, used, script):
        return
    running = wiring.scripts_reached(used)
    for pattern in patient.patterns(script):
        if all(Path(os.path.realpath(path)) in running for path in glob.glob(pattern)):
            continue
        cause = f"Slurm heeds only the last {key} line, {used[-1]}"
        if runs.site_scripts(patient, script):
            fix = f"see that {used[-1]} calls it, and take its own line out"
            yield warning(f"not sure whether the site's {key}={pattern} still runs: {cause}", fix)
            continue
        instead = f"call {patient.hook(script)} at the start of {pattern}"
        if script == "health":
            instead = schedule.beside_another_program()
        fix = f"take gpuleash's {key} line out, {RECONFIGURE}. Instead, {instead}"
        yield error(f"the site's {key}={pattern} no longer runs: {cause}", fix)
