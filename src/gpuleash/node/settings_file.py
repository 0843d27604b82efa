"""Finding and reading gpuleash.conf. Root believes only a file that no user can write."""

from __future__ import annotations

import os
import stat

from gpuleash.node import trust
from gpuleash.settings import MOST_BYTES, PATH, Settings, SettingsError, parse


def path() -> str:
    """The settings file in force, or where one would be looked for first."""
    return PATH


def load(place: str | None = None, node: str = "", least_grace: float = 30.0) -> Settings:
    """A missing file gives the defaults."""
    place = place or path()
    try:
        with open(os.open(place, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            info = os.fstat(file.fileno())
            if not stat.S_ISREG(info.st_mode):
                raise SettingsError(f"{place}: not a regular file")
            raw = file.read(MOST_BYTES + 1)
        # In a sticky directory, a user could remove the file between the reading and the check.
        weak = trust.weak_point(place) or (place if trust.owned_by_user(info) else None)
    except FileNotFoundError:
        if os.path.islink(place):
            raise SettingsError(f"{place}: a symlink to a file that is missing") from None
        raw, weak = b"", None
    except OSError as error:
        raise SettingsError(f"{place}: cannot read it: {error.strerror}") from None
    if weak:
        raise SettingsError(f"{place}: a user can write to {weak}. Fix: chown root {weak}; chmod go-w {weak}")
    return parse(raw, place, node, least_grace)


def stamp() -> str:
    """By this the shim notices a changed settings file without parsing it."""
    try:
        info = os.stat(path())
    except OSError:
        return "none"
    return f"{info.st_ino}.{info.st_size}.{info.st_ctime_ns}"
