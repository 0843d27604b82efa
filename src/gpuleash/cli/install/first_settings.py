"""The settings that `install --mode` writes, and what install says of the Mode before Slurm is pointed at it."""

from __future__ import annotations

import re
from pathlib import Path

from gpuleash import settings
from gpuleash.cli.install import InstallError, layout
from gpuleash.node import settings_file

EFFECTS = {
    "enforce": "ends the GPU processes that finished steps and jobs leave behind",
    "warn": "ends nothing, and says in each job's output what it would end",
    "audit": "ends nothing, and `gpuleash report` shows what it would end",
    "off": "does nothing",
}
NO_FILE = """\
There is no settings file, so gpuleash will ENFORCE as soon as Slurm runs it: it will end the GPU processes
that finished steps and jobs leave behind. To start in audit mode, which only logs, first run:

    {command} --mode audit"""
OLD_MODE = re.compile(rb"^[ \t]*mode[ \t]*=[ \t]*[^\s#]+[ \t]*(?:\r?\n)?", re.IGNORECASE)


def with_mode(path: Path, mode: str) -> bytes:
    """The file with that Mode. The admin's other settings stay."""
    text, continued = f"Mode={mode}\n".encode(), False
    for line in path.read_bytes().splitlines(keepends=True) if path.exists() else ():
        continues = b"\\" in line
        # A Mode on a continued line may be one partition's. If it is not, the file has two, and is refused below.
        text += line if continued or continues else OLD_MODE.sub(b"", line)
        continued = continues
    try:
        settings.parse(text)
    except settings.SettingsError:
        raise InstallError(
            f"--mode cannot change {path} and keep the rest of it. Set Mode there by hand, or remove it"
        ) from None
    return text


def in_words(mode: str, place: str | Path) -> str:
    return f"Mode is {mode}, so gpuleash {EFFECTS[mode]}. The settings are in {place}"


def notice(prefix: Path, root: Path, staged: bool, command: str) -> str:
    """What gpuleash will do once Slurm runs it. `command` repeats this install."""
    place = str(root / layout.SETTINGS) if staged else settings_file.path(str(prefix))  # A stage is for other nodes.
    if not settings_file.exists(place):
        return NO_FILE.format(command=command)
    try:
        if staged:
            chosen, place = settings.parse(Path(place).read_bytes(), place), str(prefix / layout.SETTINGS)
        else:
            chosen = settings_file.load(settings_file.candidates(str(prefix)))
            place = settings_file.path_of_mode(str(prefix)) or place
    except settings.SettingsError as error:
        return f"gpuleash will end nothing until this is fixed: {error}"
    return f"{in_words(chosen.mode, place)}."
