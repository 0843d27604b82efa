"""Finding and reading each gpuleash.conf. Root believes only a file that no user can write."""

from __future__ import annotations

import os
import stat

from gpuleash.model import Site
from gpuleash.node import records, trust
from gpuleash.settings import MOST_BYTES, PATH, Settings, SettingsError, parse_all, sets_mode

NAME = "gpuleash.conf"
UNDER_PREFIX = f"etc/{NAME}"
DEFAULT_PREFIX = "/usr/local"
PACKAGES_PREFIX = "/usr"
# The second is where a configless slurmd keeps its copy.
SLURM_DIRECTORIES = ("/etc/slurm", "/run/slurm/conf", "/etc/slurm-llnl", "/usr/local/etc")


def candidates(prefix: str | None = None) -> list[str]:
    """Where settings may be, in order: in /etc/slurm, beside slurm.conf, and under the hooks' prefix.

    A package also reads what `make install` wrote, or moving to it would turn an audit into enforcing.
    """
    slurm_conf = _slurm_conf()
    prefix = prefix or _prefix(slurm_conf)
    prefixes = [prefix, DEFAULT_PREFIX] if prefix == PACKAGES_PREFIX else [prefix]
    beside = os.path.join(os.path.dirname(slurm_conf), NAME)
    return list(dict.fromkeys([PATH, beside, *(os.path.join(each, UNDER_PREFIX) for each in prefixes)]))


def path(prefix: str | None = None) -> str:
    """Returns the first settings file that exists, or where one would be looked for first."""
    return next(filter(exists, candidates(prefix)), PATH)


def path_to_name_for_mode(node: str) -> str:
    """Returns the file to point a person to: the one that sets the node's Mode, or else the first."""
    try:
        return path_of_mode(node=node) or path()
    except SettingsError:
        return path()


def path_of_mode(prefix: str | None = None, node: str = "") -> str | None:
    """Returns the file that the node's Mode comes from, or None if it is the default. Raises SettingsError."""
    return next((place for place in candidates(prefix) if sets_mode(_content(place), node)), None)


def exists(place: str) -> bool:
    """A file that cannot be reached counts, so that it gives an error and not the next file's settings."""
    try:
        os.lstat(place)
    except OSError as error:
        return not isinstance(error, (FileNotFoundError, NotADirectoryError))
    return True


def _slurm_conf() -> str:
    """slurmd names its slurm.conf to the hooks. A command follows the hooks before its caller's environment."""
    named = os.environ.get("SLURM_CONF", "")
    if "SLURM_SCRIPT_CONTEXT" in os.environ and os.geteuid() == 0:
        return named or _recorded_slurm_conf() or f"{SLURM_DIRECTORIES[0]}/slurm.conf"
    if recorded := _recorded_slurm_conf():
        return recorded
    from gpuleash.node import slurmd  # No job has run yet, and slurmd gives a HealthCheckProgram no SLURM_CONF.

    if given := slurmd.given_conf(slurmd.pid()):
        return given
    if named.startswith("/") and os.path.isfile(named) and not trust.weak_point(named):
        return named
    usual = [f"{directory}/slurm.conf" for directory in SLURM_DIRECTORIES]
    return next(filter(os.path.isfile, usual), None) or slurmd.built_in_conf() or usual[0]


def _recorded_slurm_conf() -> str:
    try:
        return records.read_fields(f"{records.directory()}/node").get("slurm_conf", "")
    except (OSError, records.BadRecord):
        return ""


def _prefix(slurm_conf: str) -> str:
    """The hooks run a copy under PREFIX/lib/gpuleash. A command may be anywhere, so it asks Slurm's files."""
    above, installed, below = __file__.rpartition("/lib/gpuleash/")
    installed_here = bool(installed) and below.count("/") == 3  # COPY/gpuleash/node/settings_file.py
    own = (above or "/") if installed_here else DEFAULT_PREFIX
    if installed_here and not below.startswith("python/"):
        return own
    from gpuleash.node import hooks_prefix

    return hooks_prefix.find(slurm_conf) or own


def load(places: list[str] | None = None, node: str = "", site: Site | None = None) -> Settings:
    """Returns the settings of all the files, which are the defaults if there is none."""
    return parse_all({place: _content(place) for place in places or candidates()}, node, site)


def _content(place: str) -> bytes:
    if not exists(place):
        return b""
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
    return raw


def stamps(places: list[str]) -> dict[str, str]:
    """Returns, by path, a text that changes with the file. By it a sweep notices a change without parsing."""
    return {place: _stamp(place) for place in places}


def _stamp(place: str) -> str:
    try:
        info = os.stat(place)
    except OSError:
        return "none"
    return f"{info.st_ino}.{info.st_size}.{info.st_ctime_ns}"
