"""What gpuleash.conf means. Every hook reads it, so this does without the re module."""

from __future__ import annotations

import os

from gpuleash import model
from gpuleash.model import Settings as Settings
from gpuleash.model import Site
from gpuleash.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

PATH = "/etc/slurm/gpuleash.conf"
MOST_BYTES = 1 << 20
MOST_SECONDS = 3600
MOST_QUOTED = 100  # Characters of the admin's text in a message.
QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}
INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u2060\xad"))  # They come with text pasted from a web page.

KEYS = {
    "Mode": "mode",
    "ReapAt": "reap_at",
    "Scope": "scope",
    "Unowned": "unowned",
    "ExemptUsers": "exempt_users",
    "ExemptPrograms": "exempt_programs",
    "GraceSeconds": "grace_seconds",
    "KillWaitSeconds": "kill_wait_seconds",
    "Drain": "drain",
    "Devices": "devices",
    "LogFile": "log_file",
    "MetricsFile": "metrics_file",
}
CHOICES = {key: model.CHOICES[field] for key, field in KEYS.items() if field in model.CHOICES} | {
    "Drain": ["yes", "no"]
}
BOOLEANS = {"yes": True, "true": True, "on": True, "1": True, "no": False, "false": False, "off": False, "0": False}
PLACES = ("NodeName", "PartitionName")
WHOLE_NODE = ("Devices", "LogFile", "MetricsFile")
SPELLINGS = {key.lower(): key for key in (*KEYS, *PLACES)}


class SettingsError(Exception):
    """The message names the file, the line and the likely fix."""

    log_file: str | None = None  # Where the file's good lines say to log it.


def parse(raw: bytes, path: str = PATH, node: str = "", site: Site | None = None) -> Settings:
    """The settings that one file gives the node that Slurm calls `node`."""
    return parse_all({path: raw}, node, site)


def parse_all(files: dict[str, bytes], node: str = "", site: Site | None = None) -> Settings:
    """Each key comes from the first of the files that has it. Slurm's own times, in `site`, raise two defaults."""
    site = site or Site()
    general: dict[str, Any] = {
        "grace_seconds": max(Settings.grace_seconds, site.kill_wait),
        "kill_wait_seconds": max(Settings.kill_wait_seconds, site.unkillable_timeout),
    }
    readings = [_read(raw, path, node) for path, raw in files.items()]
    partitions = {name: dict(general) for reading in readings for name in reading.partitions}
    for reading in reversed(readings):
        general |= reading.general | reading.this_node
        for name, values in partitions.items():
            values |= reading.general | model.gentlest([reading.this_node, reading.partitions.get(name, {})])
    if failure := next((reading.failure for reading in readings if reading.failure), None):
        error = SettingsError(printable(failure))
        error.log_file = Settings(**general).log_file
        raise error
    hostlists = tuple(names for reading in readings for names in reading.hostlists)
    by_name = {name: Settings(**values) for name, values in partitions.items()}
    return Settings(**general, partitions=by_name, hostlists=hostlists)


def sets_mode(raw: bytes, node: str = "") -> bool:
    """Returns whether the file has a Mode for the whole of that node."""
    reading = _read(raw, "", node)
    return "mode" in reading.general | reading.this_node


def _read(raw: bytes, path: str, node: str) -> _Reading:
    reading = _Reading(path, node or os.environ.get("SLURMD_NODENAME") or os.uname().nodename.partition(".")[0])
    if len(raw) > MOST_BYTES:
        reading.failure = f"{path}: larger than {MOST_BYTES} bytes, so it is probably some other file"
        return reading
    text = raw.decode("utf-16", "replace") if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else os.fsdecode(raw)
    lines = text.translate(INVISIBLE).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for number, line in _joined(lines, reading):
        try:
            reading.take(line, number)
        except ValueError as error:
            reading.fail(number, error)
    return reading


def _joined(lines: list[str], reading: _Reading) -> Iterator[tuple[int, str]]:
    """The lines that say something, without their comments. As in slurm.conf, a backslash continues one."""
    carried: list[str] = []
    for count, typed in enumerate([*lines, ""], 1):
        number = min(count, len(lines))
        try:
            line = _without_comment(typed)
        except ValueError as error:
            reading.fail(number, error)
            continue
        key, equals, _ = line.partition("=")
        if carried and equals and key.strip().isalpha():  # A new setting, and no part of the value before it.
            carried.append(" ")
        carried.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            whole, carried = "".join(carried), []
            if whole.strip():
                yield number, whole


def _without_comment(line: str) -> str:
    before, *comment = _split(line, "#")
    if comment and before.endswith("\\"):
        raise ValueError("a backslash does not protect a #. Put a value that has one in quotes")
    return before.rstrip()


class _Reading:
    """What the lines so far have set, and where."""

    def __init__(self, path: str, node: str) -> None:
        self.general: dict[str, Any] = {}
        self.this_node: dict[str, Any] = {}
        self.partitions: dict[str, dict[str, Any]] = {}
        self.hostlists: list[str] = []
        self.failure = ""
        self._path, self._node = path, node
        self._place_indent: int | None = None  # That of the line before, if it was for some nodes or a partition.
        self._set_on: dict[tuple[str, str, str], int] = {}

    def fail(self, number: int, error: ValueError) -> None:
        self.failure = self.failure or f"{self._path}, line {number}: {error}"

    def take(self, line: str, number: int) -> None:
        pairs, indent = _pairs(line.strip()), len(line) - len(line.lstrip())
        kind, place, values = SPELLINGS.get(pairs[0][0].lower(), ""), "", self.general
        if kind not in PLACES and self._place_indent is not None and indent > self._place_indent:
            advice = "End the line above with \\ to continue it, or take the indent away"
            self.fail(number, ValueError(f"this line is indented, yet it would hold everywhere. {advice}"))
        self._place_indent = indent if kind in PLACES else None
        if kind in PLACES:
            place, pairs = _unquote(pairs[0][1]), pairs[1:]
            values = self._values_at(kind, place)
            if not pairs:
                raise ValueError(f"this {kind} line sets nothing. Put its settings on the same line")
        else:
            kind = ""
        for typed, value in pairs:
            if self.failure and typed.lower() != "logfile":  # All that still matters is where to complain.
                continue
            try:
                key = _known_key(typed)
                if kind == "PartitionName" and key in WHOLE_NODE:
                    raise ValueError(f"{key} is for a whole node, which partitions share. Move it off this line")
                if first := self._set_on.get((kind, place, key)):
                    raise ValueError(f"{key} is already set on line {first}. Keep one of the two")
                self._set_on[kind, place, key] = number
                values[KEYS[key]] = _value(key, value.strip(), self._node)
            except ValueError as error:
                self.fail(number, error)

    def _values_at(self, kind: str, place: str) -> dict[str, Any]:
        if place.lower() in ("", "default") or (kind, place) == ("NodeName", "ALL"):
            raise ValueError(f"{kind} cannot be '{place}'. For settings that hold everywhere, leave {kind}= out")
        if kind == "NodeName":
            from gpuleash import hostlist

            self.hostlists.append(place)
            return self.this_node if hostlist.contains(place, self._node) else {}
        if len(place.split()) > 1 or _has_any(place, ",;*?[]="):
            raise ValueError(f"{kind} cannot be {_quoted(place)}. Name one partition, and give each its own line")
        return self.partitions.setdefault(place, {})


def _split(text: str, separator: str) -> list[str]:
    """Split at each separator that is outside quotes. After a `#`, quotes mean nothing."""
    if not _has_any(text, "".join(QUOTES)):
        return text.split(separator)
    pieces, start, closing = [], 0, ""
    for at, char in enumerate(text):
        if closing:
            closing = "" if char == closing else closing
        elif char == separator:
            pieces.append(text[start:at])
            start = at + 1
            if separator == "#":
                break
        elif char in QUOTES and not text[at - 1 : at].isalnum():
            closing = QUOTES[char]
    if closing:
        raise ValueError(f"a quote is not closed. Add {closing} after the value")
    return [*pieces, text[start:]]


def _pairs(line: str) -> list[tuple[str, str]]:
    """As in slurm.conf, one line may hold several settings."""
    key, *pieces = _split(line, "=")
    if not pieces:
        raise ValueError(f"expected Key=Value, found {_quoted(line)}. Add the =, or start the line with #")
    pairs = []
    value: list[str] = []
    for piece in pieces[:-1]:
        words = piece.rsplit(None, 1)
        if len(words) == 2 and words[1].isalpha():
            pairs.append((key.strip(), "=".join([*value, words[0]])))
            key, value = words[1], []
        else:
            value.append(piece)
    return [*pairs, (key.strip(), "=".join([*value, pieces[-1]]))]


def _unquote(value: str) -> str:
    value = value.strip()
    closing = QUOTES.get(value[:1])
    return value[1:-1].strip() if closing and value.find(closing, 1) == len(value) - 1 else value


def _has_any(text: str, chars: str) -> bool:
    return any(map(text.__contains__, chars))


def _quoted(typed: str) -> str:
    return f"'{typed[:MOST_QUOTED]}{'...' * (len(typed) > MOST_QUOTED)}'"


def _suggestion(typed: str, known: list[str]) -> str:
    import difflib

    by_lower = {word.lower(): word for word in known}
    close = difflib.get_close_matches(typed[:MOST_QUOTED].lower(), by_lower, 1, 0.55)
    return f"Did you mean {by_lower[close[0]]}?" if close else f"Use one of: {', '.join(known)}"


def _known_key(typed: str) -> str:
    if not (key := SPELLINGS.get(typed.lower())):
        raise ValueError(f"unknown key {_quoted(typed)}. {_suggestion(typed, [*KEYS, *PLACES])}")
    if key in PLACES:
        raise ValueError(f"{key} must start its line, and a line takes only one of NodeName and PartitionName")
    return key


def _value(key: str, typed: str, node: str) -> object:
    value = _unquote(typed)
    quoted = value != typed
    if key == "Drain" and value.lower() in BOOLEANS:
        return BOOLEANS[value.lower()]
    if key in CHOICES:
        if value.lower() not in CHOICES[key]:
            raise ValueError(f"{key} cannot be {_quoted(value)}. {_suggestion(value, CHOICES[key])}")
        return value.lower()
    if key.endswith("Seconds"):
        if not (value.isascii() and value.replace(".", "", 1).isdigit() and float(value) <= MOST_SECONDS):
            raise ValueError(
                f"{key} cannot be {_quoted(value)}. Give 0 to {MOST_SECONDS}, with no unit, as in {key}=30"
            )
        return float(value)
    if key == "MetricsFile" and value.lower() in ("", "none"):
        return ""
    if key.endswith("File"):
        return _absolute(key, value, quoted).replace("%n", node)
    if value.lower() == "none":
        return ()
    if value.startswith("[") and value.endswith("]"):  # A list, as YAML and templates write it.
        value = value[1:-1]
    pieces = (piece.strip() for piece in _split(value, ","))
    return tuple(_entry(key, entry, quoted or entry != piece) for piece in pieces if (entry := _unquote(piece)))


def _entry(key: str, entry: str, quoted: bool) -> str:
    """An entry that would silently match nothing is refused."""
    users = key == "ExemptUsers"
    if ";" in entry or " /" in entry or ":/" in entry or (users and (len(entry.split()) > 1 or _has_any(entry, ":|"))):
        raise ValueError(f"{key} has {_quoted(entry)} as one entry. Separate entries with commas")
    if users:
        first, dash, last = entry.partition("-")
        several = entry == "ALL" or (dash and first.isdigit() and last.isdigit()) or _has_any(entry, "*?[]{}()")
        if several or entry == "@" or entry[0] in "%+-!$^<" or _has_any(entry, '/="'):
            raise ValueError(f"{key} cannot have {_quoted(entry)}. Give whole names, uids or @group, with commas")
        return entry
    _absolute(key, entry, quoted)
    ranges = [inside for piece in entry.split("[")[1:] if "-" in (inside := piece.partition("]")[0])]
    if key == "ExemptPrograms" and (ranges or _has_any(entry, "*?")) and not os.path.lexists(entry):
        raise ValueError(f"{key} takes no pattern such as {_quoted(entry)}. Give each program's whole path")
    # gres.conf's [128-135] means something else in a glob.
    if key == "Devices" and ("{" in entry or any(len(one) > 3 and one.replace("-", "", 1).isdigit() for one in ranges)):
        raise ValueError(f"{key} takes globs, and {_quoted(entry)} has a range. Use *, as in /dev/dri/renderD*")
    return entry


def _absolute(key: str, path: str, quoted: bool) -> str:
    if not path.startswith("/") or path.endswith("/") or "\0" in path:
        raise ValueError(f"{key} cannot be {_quoted(path)}. Give the whole path of a file, starting with /")
    if not quoted and not _is_one_path(path):
        raise ValueError(
            f"{key} has text after its path, in {_quoted(path)}. Start a comment with #, or put an odd path in quotes"
        )
    return path


def _is_one_path(path: str) -> bool:
    """A space or a separator ends a path, unless a file or a directory really has it in its name."""
    directory, name = os.path.split(path)
    if _has_break(name):
        return os.path.lexists(path)
    return not _has_break(directory) or os.path.isdir(directory)


def _has_break(text: str) -> bool:
    return any(map(str.isspace, text)) or _has_any(text, ',;"')
