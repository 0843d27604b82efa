"""This node's Slurm as its files and its daemons show it, and the installations of gpuleash that it leads to."""

from __future__ import annotations

import os
import re
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from gpuleash.cli.install import layout, wiring
from gpuleash.node import programs, records, slurmconf, slurmd

CONTROLLER_SECONDS = 5.0


class Plugin(NamedTuple):
    """A line of plugstack.conf."""

    line: slurmconf.Line
    required: bool
    path: Path
    arguments: list[str]


class Site:
    """Whatever reads one of Slurm's files raises OSError if it cannot."""

    @cached_property
    def slurmd(self) -> int | None:
        """Its pid."""
        return slurmd.pid()

    @cached_property
    def conf(self) -> str | None:
        """The path of slurm.conf."""
        found = slurmconf.locate(slurmd.given_conf(self.slurmd) or records.load().slurm_conf) or slurmd.built_in_conf()
        return found and os.path.abspath(found)

    @property
    def environment(self) -> dict[str, str]:
        """For Slurm's commands."""
        return os.environ | ({"SLURM_CONF": self.conf} if self.conf else {})

    @cached_property
    def values(self) -> dict[str, list[str]]:
        return slurmconf.read(self.conf) if self.conf else {}

    def value(self, key: str, default: str = "") -> str:
        """The last one wins."""
        return self.values.get(key.lower(), [default])[-1]

    def beside_conf(self, path: str) -> str:
        return os.path.join(os.path.dirname(self.conf or ""), path)

    def patterns(self, script: str) -> list[str]:
        """Every value of the key that should lead to `script`. A configless cluster ships scripts by bare name."""
        return [self.beside_conf(value) for value in self.values.get(wiring.KEYS[script].lower(), []) if value]

    def patterns_in_force(self, script: str) -> list[str]:
        """The same by the controller, which may not have read the file since it changed. Raises ProgramError."""
        values = re.findall(rf"^{wiring.KEYS[script]}(?:\[\d+\])? *= (\S+)", self._shown, re.MULTILINE)
        return [self.beside_conf(value) for value in values if value != "(null)"]

    @cached_property
    def _shown(self) -> str:
        return programs.run(["scontrol", "show", "config"], CONTROLLER_SECONDS, self.environment)

    @property
    def plugstack(self) -> str:
        return self.beside_conf(self.value("PlugStackConfig") or "plugstack.conf")

    @cached_property
    def plugins(self) -> list[Plugin]:
        """In the order in which Slurm calls them."""
        plugins = []
        for line in slurmconf.lines(self.plugstack) if self.conf and os.path.exists(self.plugstack) else ():
            kind, *words = line.text.split()
            if words and kind.lower() in ("optional", "required"):
                places = [Path(directory, words[0]) for directory in self.value("PluginDir").split(":")]
                path = next(filter(os.path.exists, places), Path(words[0]))
                plugins.append(Plugin(line, kind.lower() == "required", path, words[1:]))
        return plugins

    @property
    def shims(self) -> list[Plugin]:
        return [plugin for plugin in self.plugins if plugin.path.name == layout.SHIM.name]

    @cached_property
    def prefixes(self) -> list[Path]:
        """The real path of each prefix that has a script or a shim which Slurm's files lead to."""
        reached = wiring.files_named(pattern for script in layout.SCRIPTS for pattern in self.patterns(script))
        paths = [*reached, *(Path(os.path.realpath(shim.path)) for shim in self.shims if shim.path.is_absolute())]
        own = (layout.SHIM, *(layout.HOOKS / script for script in layout.SCRIPTS))
        return list(dict.fromkeys(path.parents[2] for path in paths if Path(*path.parts[-3:]) in own))
