"""What the checks look at: the site, with the installation that it uses and the settings."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import sys
from functools import cached_property
from pathlib import Path

from gpuleash import settings
from gpuleash.cli.install import layout, runtime, shim
from gpuleash.cli.install.site import Site
from gpuleash.node import proc, programs, records, settings_file, slurmconf

SLURM_SECONDS = 5.0
DEFAULT_KILL_WAIT = 30
SEVERAL_LINES_FROM = "24.05"


class NodeSetup(Site):
    def __init__(self, prefix: str | None = None) -> None:
        self._given = prefix

    @cached_property
    def prefix(self) -> Path:
        """The one given, or else the one that Slurm's files lead to, or else a likely one."""
        if self._given:
            return Path(os.path.realpath(self._given))
        with contextlib.suppress(OSError):
            if self.prefixes:
                return self.prefixes[0]
        likely = [Path(place) for place in (layout.DEFAULT_PREFIX, "/usr", "/opt/gpuleash", sys.prefix)]
        return next(filter(layout.read_manifest, likely), likely[0])

    @cached_property
    def manifest(self) -> layout.Manifest | None:
        return layout.read_manifest(self.prefix)

    def hook(self, script: str) -> Path:
        return self.prefix / layout.HOOKS / script

    @cached_property
    def hooks_are_current(self) -> bool:
        """Whether their copy of the package is this command's."""
        if not self.manifest:
            return False
        copy = self.prefix / self.manifest.code
        return all(
            (copy / name).is_file() and (copy / name).read_bytes() == data for name, data in runtime.sources().items()
        )

    @property
    def install_command(self) -> str:
        return f"sudo gpuleash install --prefix {shlex.quote(str(self.prefix))}"

    @cached_property
    def slurm_release(self) -> str | None:
        return shim.slurm_release()

    def patterns_used(self, script: str) -> list[str]:
        """Of a key that is set several times, Slurm may heed only the last."""
        several = script != "health" and (self.slurm_release or SEVERAL_LINES_FROM) >= SEVERAL_LINES_FROM
        return self.patterns(script) if several else self.patterns(script)[-1:]

    def seconds(self, key: str, default: int) -> int:
        return int(self.value(key)) if self.value(key).isdecimal() else default

    def ask(self, *command: str) -> str:
        """Run one of Slurm's commands, with times in Unix time. Raises ProgramError."""
        steering = ("SQUEUE_", "SCONTROL_", "SCANCEL_", "SLURM_CLUSTERS")
        env = {key: value for key, value in self.environment.items() if not key.startswith(steering)}
        return programs.run(command, SLURM_SECONDS, env | {"SLURM_TIME_FORMAT": "%s"})

    @cached_property
    def node(self) -> str:
        """Slurm's name for this node, which need not be the host's."""
        if told := os.environ.get("SLURMD_NODENAME") or records.load().node:
            return told
        with contextlib.suppress(OSError):
            if given := re.search(rb"\0-[bcDsvZ]*N\0?([^\0]+)", proc.read(f"/proc/{self.slurmd}/cmdline") or b""):
                return os.fsdecode(given[1])
        with contextlib.suppress(programs.ProgramError):
            if self.conf and (aliases := self.ask("scontrol", "show", "aliases").split()):
                return aliases[0]
        return os.uname().nodename.partition(".")[0]

    @property
    def kill_wait(self) -> int:
        with contextlib.suppress(OSError):  # The check of slurm.conf reports it.
            return self.seconds("KillWait", DEFAULT_KILL_WAIT)
        return DEFAULT_KILL_WAIT

    @property
    def has_cgroups(self) -> bool:
        """Whether Slurm itself ends all of a step. That is its default."""
        return self.value("ProctrackType", "proctrack/cgroup").endswith("cgroup")

    @cached_property
    def settings_path(self) -> str:
        """The first of the files that this installation's hooks read."""
        return settings_file.path(str(self.prefix))

    @cached_property
    def settings_files(self) -> list[str]:
        return list(filter(settings_file.exists, settings_file.candidates(str(self.prefix))))

    def load_settings(self) -> settings.Settings:
        site = slurmconf.site(self.conf, self.node)
        return settings_file.load(settings_file.candidates(str(self.prefix)), self.node, site)

    @cached_property
    def settings(self) -> settings.Settings | None:
        """None for a bad file, which one check reports."""
        with contextlib.suppress(settings.SettingsError):
            return self.load_settings()
        return None
