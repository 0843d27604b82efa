"""Whether Slurm loads the plugin. It says next to nothing when an `optional` plugin fails."""

from __future__ import annotations

import os
from pathlib import Path

from gpuleash.cli.doctor import Findings, error, ok, tighten, warning
from gpuleash.cli.doctor.node_setup import NodeSetup
from gpuleash.cli.install import elf, files, layout
from gpuleash.cli.install.site import Plugin
from gpuleash.node import programs, slurm, trust

SRUN_SECONDS = 8.0


def listed(setup: NodeSetup) -> Findings:
    if not setup.conf:
        return
    include = f"include {setup.prefix / layout.PLUGSTACK}"
    if not setup.shims:
        fix = f"add `{include}` as its first line"
        yield error(
            f"{setup.plugstack} does not list the plugin, so nothing is cleaned up when a step ends",
            fix if setup.manifest else f"{fix}, and run {setup.install_command}",
        )
        return
    first, *again = setup.shims
    for plugin in again:
        yield error(f"{_place(plugin)} lists the plugin a second time", f"keep only `{include}` in {setup.plugstack}")
    if first.required:
        yield warning(
            f"{_place(first)} lists the plugin as required, so slurmd and srun will stop working at a Slurm upgrade",
            f"replace that line with `{include}`",
        )
    for plugin in setup.plugins[: setup.plugins.index(first)]:
        if "pyxis" in plugin.path.name:
            yield warning(
                f"{_place(plugin)} lists pyxis before gpuleash. It removes a container before gpuleash can see what "
                "holds a GPU there",
                f"make `{include}` the first line of {setup.plugstack}, and list the plugin nowhere else",
            )
    hooks = next((word[6:] for word in first.arguments if word.startswith("hooks=/")), None)
    if not hooks or not os.path.isfile(f"{hooks}/epilog"):
        yield error(
            f"{_place(first)} has no hooks= that names gpuleash's scripts, so nothing is cleaned up when a step ends",
            f"replace that line with `{include}`, and run {setup.install_command}",
        )
    yield from _loadable(setup, first)


def _place(plugin: Plugin) -> str:
    return f"{plugin.line.path}, line {plugin.line.number}"


def _loadable(setup: NodeSetup, plugin: Plugin) -> Findings:
    path, running, again = plugin.path, setup.slurm_release, setup.install_command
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
        yield from _loaded_by_srun(setup, path, built)
        if closed := files.closed_to_users(Path(os.path.realpath(path))):
            yield warning(f"users cannot enter {closed}, so their srun cannot load the plugin", f"chmod o+x {closed}")


def _loaded_by_srun(setup: NodeSetup, path: Path, built: str) -> Findings:
    try:
        loaded = slurm.loads_the_plugin(setup.conf, SRUN_SECONDS)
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
            f"`srun -vvv --help` says why. Check for a noexec mount, or build it anew: {setup.install_command}",
        )
