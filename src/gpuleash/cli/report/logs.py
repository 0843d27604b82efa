"""Finding the logs, and reading them a line at a time, compressed or not."""

from __future__ import annotations

import contextlib
import errno
import importlib
import io
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import IO

STDIN = "-"
MOST_LINE_BYTES = 4 << 20
# What logrotate adds: .1, -20260301 or a dateformat of the site's, then perhaps the compressor's suffix.
ROTATION = r"([-._]\d[-._\dT]*)?(\.(gz|xz|bz2|zst))?"
OPENERS = {b"\x1f\x8b": "gzip", b"\xfd7zXZ": "lzma", b"BZh": "bz2", b"\x28\xb5\x2f\xfd": "compression.zstd"}


class CutShort(Exception):
    """A compressed file is damaged from here on."""


def with_rotations(path: str) -> list[str]:
    """Those that exist."""
    directory, name = os.path.split(path)
    try:
        siblings = sorted(os.listdir(directory))
    except FileNotFoundError:
        return []
    except OSError:
        return [path]
    found = [os.path.join(directory, other) for other in siblings if re.fullmatch(re.escape(name) + ROTATION, other)]
    return _distinct(found)


def named(paths: Iterable[str]) -> list[str]:
    """A directory stands for the files below it that have .jsonl or gpuleash in their names."""
    found: list[str] = []
    unlisted: list[OSError] = []  # Reading such a directory fails in the same way, and is then reported.
    for path in paths:
        if path == STDIN or not os.path.isdir(path):
            found.append(path)
            continue
        for directory, _, names in os.walk(path, onerror=unlisted.append):
            logs = (os.path.join(directory, name) for name in names if ".jsonl" in name or "gpuleash" in name)
            found += filter(os.path.isfile, logs)
    return _distinct(sorted([*found, *(error.filename for error in unlisted)]))


def _distinct(paths: list[str]) -> list[str]:
    """A file counts once, however many names it is given by."""
    first: dict[object, str] = {}
    for path in paths:
        identity: object = path
        with contextlib.suppress(OSError):
            info = os.stat(path)
            identity = info.st_dev, info.st_ino
        first.setdefault(identity, path)
    return list(first.values())


def entries(path: str) -> Iterator[bytes]:
    """The lines, without what gathered them: `node1: ` in front, or a heading of `clush -b` or dshbak above."""
    heading: list[bytes] = []
    for line in _lines(path):
        rule = not line.strip(b"-")
        if len(heading) == 2 and rule:
            heading = []
        elif rule or (len(heading) == 1 and b"{" not in line):
            heading.append(line)
        else:
            yield from (*heading, line[max(0, line.find(b"{")) :])
            heading = []
    yield from heading


def _lines(path: str) -> Iterator[bytes]:
    """Of a line that is too long, only its start. Raises OSError and CutShort."""
    with open(sys.stdin.fileno() if path == STDIN else path, "rb", closefd=path != STDIN) as file:
        stream = _decompressed(file)
        try:
            while line := stream.readline(MOST_LINE_BYTES):
                rest = line
                while rest and not rest.endswith(b"\n"):
                    rest = stream.readline(MOST_LINE_BYTES)
                    line = (line.lstrip(b"\0") + rest)[:MOST_LINE_BYTES]
                if line := line.lstrip(b"\0").strip():  # copytruncate and power cuts leave runs of NUL.
                    yield line
        except Exception as error:  # Each decompressor has errors of its own.
            if stream is file:
                raise
            raise CutShort(str(error)) from None


def _decompressed(file: io.BufferedReader) -> IO[bytes]:
    start = file.peek(8)
    if not (module := next((name for magic, name in OPENERS.items() if start.startswith(magic)), None)):
        return file
    try:
        stream: IO[bytes] = importlib.import_module(module).open(file)
    except ImportError:
        raise OSError(errno.ENOTSUP, f"this Python lacks {module}. Unpack it into `gpuleash report -`") from None
    return stream
