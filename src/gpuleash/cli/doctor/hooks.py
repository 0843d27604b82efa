"""Whether slurm.conf is there, and leads to the prolog and epilog scripts."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path

from gpuleash.cli.doctor import RECONFIGURE, Findings, error, ok, runs, tighten, warning
from gpuleash.cli.doctor.patient import SEVERAL_LINES_FROM, Patient
from gpuleash.cli.install import layout, wiring
from gpuleash.node import programs, slurmconf, trust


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
        yield ok(f"ProctrackType is {kind}, whose leftovers gpuleash ends")
    elif kind.endswith("cgroup"):
        yield ok(f"ProctrackType is {kind}, so Slurm itself ends what a step leaves. gpuleash is only a backstop")
    else:
        yield warning(
            f"ProctrackType is {kind}, which gpuleash is not made for",
            "set ProctrackType=proctrack/cgroup if you can, or else proctrack/linuxproc, and restart the daemons",
        )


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
            f"the controller cannot be asked, so what the node cannot settle is spared: {failure}",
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
    elif _reaching(patient, patterns, other):
        yield error(f"{key} leads to gpuleash's {other}, not to its {script}", f"use {path} there, {RECONFIGURE}")
    elif caller := next((found for found, text in calls.items() if _may_call(text, script)), None):
        yield warning(
            f"{caller} speaks of gpuleash, but doctor cannot follow it to {path}",
            "check that it runs that script, or name the script there by its whole path",
        )
    else:
        add = f"add {key}={path} to {patient.conf}, {RECONFIGURE}"
        if patterns and glob.has_magic(patterns[-1]):
            add = f"ln -s {path} {re.sub(r'[*?]+', 'gpuleash', patterns[-1])}"
        elif sites and (patient.slurm_release or "") < SEVERAL_LINES_FROM:
            add = f"call {path} from {patterns[-1]}"
        yield error(f"{key} does not lead to {path}", add)


def _displaced(patient: Patient, script: str) -> Findings:
    """A site's own line that Slurm ignores, because gpuleash's comes after it."""
    key, used = wiring.KEYS[script], patient.patterns_used(script)
    if not _reaching(patient, used, script):
        return
    running = wiring.scripts_reached(used)
    for pattern in patient.patterns(script):
        if any(Path(os.path.realpath(path)) not in running for path in glob.glob(pattern)):
            yield error(
                f"the site's {key}={pattern} no longer runs: Slurm heeds only the last {key} line, {used[-1]}",
                f"keep one {key} line, for a script that calls {pattern} and {patient.hook(script)}, {RECONFIGURE}",
            )


def _may_call(text: str, script: str) -> bool:
    """Whether a script puts a path to gpuleash together at run time."""
    return "gpuleash" in text and bool(re.search(rf"[$`][^\n]*(/{script}\b|gpuleash)|gpuleash/\$", text))
