"""/etc/slurm/gpuleash.conf. Every hook reads it, so this does without the re module."""

from __future__ import annotations

import os
import stat

from gpuleash.node import trust
from gpuleash.text import printable

PATH = "/etc/slurm/gpuleash.conf"
MOST_BYTES = 1 << 20
MOST_SECONDS = 3600
QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}


class SettingsError(Exception):
    """The message names the file, the line and the likely fix."""

    log_file: str | None = None  # Where the file's good lines say to log it.


class Settings:
    """The defaults. docs/settings.md explains each."""

    mode: str = "enforce"
    reap_at: str = "step"
    scope: str = "all"
    unowned: str = "report"
    exempt_users: tuple[str, ...] = ()
    exempt_programs: tuple[str, ...] = ()
    grace_seconds: float = 30.0
    kill_wait_seconds: float = 60.0
    log_file: str = "/var/log/gpuleash.jsonl"
    metrics_file: str = ""

    def __init__(self, **values: object) -> None:
        vars(self).update(values)


KEYS = {
    "Mode": "mode",
    "ReapAt": "reap_at",
    "Scope": "scope",
    "Unowned": "unowned",
    "ExemptUsers": "exempt_users",
    "ExemptPrograms": "exempt_programs",
    "GraceSeconds": "grace_seconds",
    "KillWaitSeconds": "kill_wait_seconds",
    "LogFile": "log_file",
    "MetricsFile": "metrics_file",
}
CHOICES = {
    "Mode": ["enforce", "audit", "off"],
    "ReapAt": ["step", "job"],
    "Scope": ["all", "gpu"],
    "Unowned": ["report", "reap"],
}


def load(path: str = PATH) -> Settings:
    """A missing file gives the defaults."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise SettingsError(f"{path}: not a regular file")
            raw = file.read(MOST_BYTES + 1)
        weak = trust.weak_point(path)
    except FileNotFoundError:
        if os.path.islink(path):
            raise SettingsError(f"{path}: a symlink to a file that is missing") from None
        return Settings()
    except OSError as error:
        raise SettingsError(f"{path}: cannot read it: {error.strerror}") from None
    if weak:
        raise SettingsError(f"{path}: a user can write to {weak}. Fix: chown root {weak}; chmod go-w {weak}")
    if len(raw) > MOST_BYTES:
        raise SettingsError(f"{path}: larger than {MOST_BYTES} bytes, so it is probably some other file")
    return parse(raw, path)


def parse(raw: bytes, path: str = PATH) -> Settings:
    text = raw.decode("utf-16", "replace") if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else os.fsdecode(raw)
    lines = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    values: dict[str, object] = {}
    first_seen: dict[str, int] = {}
    carried, failure = "", None
    for number, line in enumerate([*lines, ""], 1):
        try:
            line = carried + _split(line, "#")[0].strip()
            carried = line[:-1] if line.endswith("\\") else ""
            for typed, value in _pairs(line) if line and not line.endswith("\\") else ():
                key = _known_key(typed)
                if key in first_seen:
                    raise ValueError(f"{key} is already set on line {first_seen[key]}. Keep one of the two")
                first_seen[key] = number
                values[KEYS[key]] = _value(key, value)
        except ValueError as error:
            failure = failure or SettingsError(printable(f"{path}, line {min(number, len(lines))}: {error}"))
    settings = Settings(**values)
    if failure:
        failure.log_file = settings.log_file
        raise failure
    return settings


def _split(text: str, separator: str) -> list[str]:
    """Split at each separator that is outside quotes. After a `#`, quotes mean nothing."""
    pieces, closing = [""], ""
    for char in text:
        if closing:
            closing = "" if char == closing else closing
        elif char == separator:
            if separator == "#":
                break
            pieces.append("")
            continue
        elif char in QUOTES and not pieces[-1][-1:].isalnum():
            closing = QUOTES[char]
        pieces[-1] += char
    if closing:
        raise ValueError(f"a quote is not closed. Add {closing} after the value")
    return pieces


def _pairs(line: str) -> list[tuple[str, str]]:
    """As in slurm.conf, one line may hold several settings."""
    key, *pieces = _split(line, "=")
    if not pieces:
        raise ValueError(f"expected Key=Value, found '{line[:60]}'. Add the =, or start the line with #")
    pairs, value = [], ""
    for piece in pieces[:-1]:
        words = piece.rsplit(None, 1)
        if len(words) == 2 and words[1].isalpha():
            pairs.append((key.strip(), (value + words[0]).strip()))
            key, value = words[1], ""
        else:
            value += piece + "="
    return [*pairs, (key.strip(), (value + pieces[-1]).strip())]


def _unquote(value: str) -> str:
    value = value.strip()
    closing = QUOTES.get(value[:1])
    return value[1:-1].strip() if closing and value.find(closing, 1) == len(value) - 1 else value


def _suggestion(typed: str, known: list[str]) -> str:
    import difflib

    by_lower = {word.lower(): word for word in known}
    close = difflib.get_close_matches(typed.lower(), by_lower, 1, 0.55)
    return f"Did you mean {by_lower[close[0]]}?" if close else f"Use one of: {', '.join(known)}"


def _known_key(typed: str) -> str:
    for key in KEYS:
        if key.lower() == typed.lower():
            return key
    raise ValueError(f"unknown key '{typed}'. {_suggestion(typed, list(KEYS))}")


def _value(key: str, typed: str) -> object:
    value = _unquote(typed)
    if key in CHOICES:
        if value.lower() not in CHOICES[key]:
            raise ValueError(f"{key} cannot be '{value}'. {_suggestion(value, CHOICES[key])}")
        return value.lower()
    if key.endswith("Seconds"):
        if not (value.isascii() and value.replace(".", "", 1).isdigit() and float(value) <= MOST_SECONDS):
            raise ValueError(f"{key} cannot be '{value}'. Give 0 to {MOST_SECONDS}, with no unit, as in {key}=30")
        return float(value)
    if key.endswith("File"):
        return "" if key == "MetricsFile" and value.lower() in ("", "none") else _absolute(key, value)
    items = [item for piece in _split(value, ",") if (item := _unquote(piece))]
    if value.lower() == "none":
        return ()
    for item in items:
        if ";" in item or " /" in item or (key == "ExemptUsers" and len(item.split()) > 1):
            raise ValueError(f"{key} has '{item}' as one entry. Separate entries with commas")
    return tuple(items if key == "ExemptUsers" else (_absolute(key, item) for item in items))


def _absolute(key: str, path: str) -> str:
    if not path.startswith("/") or path.endswith("/") or "\0" in path:
        raise ValueError(f"{key} cannot be '{path}'. Give the whole path of a file, starting with /")
    return path
