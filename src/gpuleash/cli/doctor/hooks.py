"""Whether slurm.conf is there, and leads to the prolog and epilog scripts."""

from __future__ import annotations

import fnmatch
import glob
import os
from pathlib import Path

from gpuleash.cli.doctor import PROVE, RECONFIGURE, Findings, ago, error, ok, schedule, tighten, warning
from gpuleash.cli.doctor.node_setup import SEVERAL_LINES_FROM, NodeSetup
from gpuleash.cli.install import layout, wiring
from gpuleash.node import programs, records, slurmconf, trust

LINK_NAME = "zz-gpuleash"  # Slurm runs a glob's matches in reverse order, so this one comes first.


def slurm(setup: NodeSetup) -> Findings:
    if (typed := os.environ.get("SLURM_CONF")) and not os.path.isfile(typed):
        yield error(f"SLURM_CONF names {typed}, which is not a file", "correct SLURM_CONF, or unset it")
    if not setup.conf:
        yield error(
            f"no slurm.conf was found in {', '.join(slurmconf.PLACES)}",
            "run doctor on a compute node, or set SLURM_CONF. A configless node has the file only once slurmd runs",
        )
        return
    kind = setup.value("ProctrackType", "proctrack/cgroup")
    yield ok(f"Slurm {setup.slurm_release or 'of an unknown release'}, with {setup.conf}")
    if kind.endswith("linuxproc"):
        yield ok(f"ProctrackType is {kind}, under which processes can outlive their jobs. gpuleash finds those")
    elif setup.has_cgroups:
        yield from _gains_beside_cgroups(setup)
    else:
        yield warning(
            f"ProctrackType is {kind}, which gpuleash is not made for",
            "set ProctrackType=proctrack/cgroup if you can, or else proctrack/linuxproc, and restart the daemons",
        )


def _gains_beside_cgroups(setup: NodeSetup) -> Findings:
    yield ok("ProctrackType is proctrack/cgroup, so Slurm itself ends what a step leaves, even with GPULEASH=job")
    yield ok(
        "beside cgroups, gpuleash can free the GPU of a dead rank while its step runs, end GPU holders that came "
        "over ssh and that pam_slurm_adopt did not catch, and prove that GPU memory was released"
    )
    chosen = setup.settings
    if chosen and (chosen.reap_at not in ("rank", "parent") or chosen.unowned == "report"):
        yield ok(f"for dead ranks and ssh, put the two lines ReapAt=rank and Unowned=adopt in {setup.settings_path}")


def hooks(setup: NodeSetup) -> Findings:
    if not setup.conf:
        return
    for script in ("prolog", "epilog"):
        yield from runnable(setup, script)
        yield from _wired(setup, script)
    for script in layout.SCRIPTS:
        yield from _displaced(setup, script)
    if others := [str(prefix) for prefix in setup.prefixes if prefix != setup.prefix]:
        yield warning(
            f"Slurm's files lead to gpuleash under {', '.join(others)} as well as under {setup.prefix}",
            "use one installation in slurm.conf and plugstack.conf, and uninstall the other",
        )


def in_force(setup: NodeSetup) -> Findings:
    if not setup.conf:
        return
    try:
        stale = [
            wiring.KEYS[script]
            for script in layout.SCRIPTS
            if not _reaching(setup, setup.patterns_in_force(script), script)
            and _reaching(setup, setup.patterns_used(script), script)
        ]
    except programs.ProgramError as failure:
        yield warning(
            f"the controller cannot be asked, so processes of jobs that may still run are left alone: {failure}",
            "check that `scontrol show config` works on this node",
        )
        return
    if stale:
        yield warning(
            f"{setup.conf} has gpuleash in {' and '.join(stale)}, but the controller's settings do not",
            f"put the same slurm.conf on the controller, {RECONFIGURE}",
        )
    else:
        yield ok("the controller answers")


def _reaching(setup: NodeSetup, patterns: list[str], script: str) -> str | None:
    """Returns the first pattern that names the script."""
    return next((one for one in patterns if wiring.names([one], setup.hook(script))), None)


def runnable(setup: NodeSetup, script: str) -> Findings:
    key = wiring.KEYS[script]
    for pattern in setup.patterns_used(script):
        if not (matches := glob.glob(pattern)):
            yield error(
                f"{key}={pattern} matches no file, so Slurm drains the node at the next job",
                setup.install_command if "gpuleash" in pattern else f"correct {key}, {RECONFIGURE}",
            )
        for path in matches:
            if not os.path.isfile(path) or not os.stat(path).st_mode & 0o111:
                yield error(
                    f"{key} names {path}, which is not an executable file, so Slurm drains the node at the next job",
                    f"chmod +x {path}" if os.path.isfile(path) else f"take {path} away, or narrow {key}",
                )


def _wired(setup: NodeSetup, script: str) -> Findings:
    key, patterns, path = wiring.KEYS[script], setup.patterns_used(script), setup.hook(script)
    other = "epilog" if script == "prolog" else "prolog"
    sites, ran = wiring.sites_own(patterns), records.last_run(script)
    for weak in filter(None, (trust.weak_point(each) for pattern in patterns for each in glob.glob(pattern))):
        yield error(f"slurmd runs {key} as root, and a user can write to {weak}", tighten(weak))
    if pattern := _reaching(setup, patterns, script):
        direct = os.path.realpath(pattern) == str(path)
        said = f"{key} is {pattern}" if direct else f"{key}={pattern} leads to {path}"
        yield ok(f"{said}, which last ran {ago(ran)}" if ran else f"{said}, which has yet to run")
    elif _reaching(setup, setup.patterns(script), script):
        yield error(
            f"{key} is set more than once, and before Slurm {SEVERAL_LINES_FROM} only the last line counts",
            f"keep the last line alone, and call {path} from {patterns[0]}",
        )
    elif sites and ran and wiring.has_run_since_changed(script, [*sites, setup.conf or ""]):
        yield ok(f"{key}={patterns[-1]} last ran {path} {ago(ran)}")
    elif sites:
        yield warning(
            f"not sure whether {key}={patterns[-1]} runs {path}",
            f"{PROVE}. If that finds that it does not, {_way_in(setup, script)}",
        )
    elif _reaching(setup, patterns, other):
        yield error(f"{key} leads to gpuleash's {other}, not to its {script}", f"use {path} there, {RECONFIGURE}")
    else:
        yield error(f"{key} does not lead to {path}", _way_in(setup, script))


def _way_in(setup: NodeSetup, script: str) -> str:
    """The manual's way to add the script to what the site has."""
    key, patterns, path = wiring.KEYS[script], setup.patterns_used(script), setup.hook(script)
    for directory, names in map(os.path.split, patterns):
        link = names.replace("*", LINK_NAME, 1)
        if "*" in names and fnmatch.fnmatch(link, names) and not glob.has_magic(directory + link):
            return f"ln -s {path} {directory}/{link}"
    if not patterns:
        return f"add {key}={path} to {setup.conf}, {RECONFIGURE}"
    if (setup.slurm_release or "") >= SEVERAL_LINES_FROM:
        return f"add {key}={path} to {setup.conf}, above the site's own, {RECONFIGURE}"
    return f"call {path} at the start of {patterns[-1]}"


def _displaced(setup: NodeSetup, script: str) -> Findings:
    """A site's own line that Slurm ignores, because gpuleash's comes after it."""
    key, used = wiring.KEYS[script], setup.patterns_used(script)
    if not _reaching(setup, used, script):
        return
    running = wiring.files_named(used)
    for pattern in setup.patterns(script):
        if all(Path(os.path.realpath(path)) in running for path in glob.glob(pattern)):
            continue
        cause = f"Slurm heeds only the last {key} line, {used[-1]}"
        if wiring.sites_own(used):  # One of those may call it.
            continue
        instead = f"call {setup.hook(script)} at the start of {pattern}"
        if script == "health":
            instead = schedule.beside_another_program()
        fix = f"take gpuleash's {key} line out, {RECONFIGURE}. Instead, {instead}"
        yield error(f"the site's {key}={pattern} no longer runs: {cause}", fix)


def way_to_be_run(setup: NodeSetup, script: str) -> str:
    """Returns the fix for a hook that a job did not run."""
    return (
        f"see that {wiring.KEYS[script]} calls {setup.hook(script)} each time: before any `exit` or `exec`, and "
        "with Slurm's environment, so not through `env -i` or sudo"
    )
