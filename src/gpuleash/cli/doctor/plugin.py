"""Whether Slurm loads the plugin. It says next to nothing when an `optional` plugin fails."""

from __future__ import annotations

import os
from pathlib import Path

from gpuleash.cli.doctor import Findings, error, ok, tighten, warning
from gpuleash.cli.doctor.patient import Patient
from gpuleash.cli.install import elf, files, layout
from gpuleash.cli.install.site import Plugin
from gpuleash.node import programs, slurm, trust

SRUN_SECONDS = 8.0


def listed(patient: Patient) -> Findings:
    if not patient.conf:
        return
    include = f"include {patient.prefix / layout.PLUGSTACK}"
    if not patient.shims:
        fix = f"add `{include}` as its first line"
        yield error(
            f"{patient.plugstack} does not list the plugin, so nothing is cleaned up when a step ends",
            fix if patient.manifest else f"{fix}, and run {patient.install_command}",
        )
        return
    first, *again = patient.shims
    for plugin in again:
        yield error(f"{_place(plugin)} lists the plugin a second time", f"keep only `{include}` in {patient.plugstack}")
    if first.required:
        yield warning(
            f"{_place(first)} lists the plugin as required, so slurmd and srun will stop working at a Slurm upgrade",
            f"replace that line with `{include}`",
        )
    for plugin in patient.plugins[: patient.plugins.index(first)]:
        if "pyxis" in plugin.path.name:
            yield warning(
                f"{_place(plugin)} lists pyxis before gpuleash. It removes a container before gpuleash can see what "
                "holds a GPU there",
                f"make `{include}` the first line of {patient.plugstack}, and list the plugin nowhere else",
            )
    hooks = next((word[6:] for word in first.arguments if word.startswith("hooks=/")), None)
    if not hooks or not os.path.isfile(f"{hooks}/epilog"):
        yield error(
            f"{_place(first)} has no hooks= that names gpuleash's scripts, so nothing is cleaned up when a step ends",
            f"replace that line with `{include}`, and run {patient.install_command}",
        )
    yield from _loadable(patient, first)


def _place(plugin: Plugin) -> str:
    return f"{plugin.line.path}, line {plugin.line.number}"


def _loadable(patient: Patient, plugin: Plugin) -> Findings:
    path, running, again = plugin.path, patient.slurm_release, patient.install_command
    if not path.is_file():
        yield error(f"{_place(plugin)} lists {path}, which is missing", again)
    elif weak := trust.weak_point(str(path)) or trust.weak_point(plugin.line.path):
        yield error(f"slurmstepd loads {path} as root, and a user can write to {weak}", tighten(weak))
    elif not (built := elf.plugin_release(path.read_bytes())):
        yield error(f"{path} is damaged, or is no Slurm plugin, so Slurm cannot load it", again)
    elif running and built != running:
        yield error(
            f"{path} was built for Slurm {built}, so Slurm {running} does not load it",
            f"install the headers of Slurm {running}, then run {again}",
        )
    else:
        yield from _loaded_by_srun(patient, path, built)
        if closed := files.closed_to_users(Path(os.path.realpath(path))):
            yield warning(f"users cannot enter {closed}, so their srun cannot load the plugin", f"chmod o+x {closed}")


def _loaded_by_srun(patient: Patient, path: Path, built: str) -> Findings:
    try:
        loaded = slurm.loads_the_plugin(patient.conf, SRUN_SECONDS)
    except programs.ProgramError as failure:
        yield warning(
            f"{path} was built for Slurm {built}, but loading it could not be tried: {failure}",
            "make `srun --help` work on this node. It lists --gpuleash if the plugin loads",
        )
        return
    if loaded:
        yield ok(f"{path} is listed, was built for Slurm {built}, and loads")
    else:
        yield error(
            f"Slurm cannot load {path}",
            f"`srun -vvv --help` says why. Check for a noexec mount, or build it anew: {patient.install_command}",
        )
