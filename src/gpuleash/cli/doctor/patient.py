"""What the checks look at: the site, with the installation that it uses and the settings."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from functools import cached_property
from pathlib import Path

from gpuleash import settings
from gpuleash.cli.install import layout, shim
from gpuleash.cli.install.site import Site


class Patient(Site):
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

    @property
    def install_command(self) -> str:
        return f"sudo gpuleash install --prefix {shlex.quote(str(self.prefix))}"

    @cached_property
    def slurm_release(self) -> str | None:
        return shim.slurm_release()

    @cached_property
    def settings(self) -> settings.Settings | None:
        """None for a bad file, which one check reports."""
        with contextlib.suppress(settings.SettingsError):
            return settings.load()
        return None
