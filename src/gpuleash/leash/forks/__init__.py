"""Forks that never pin a GPU. This directory goes on the PYTHONPATH of other programs, so put nothing else in it."""

from __future__ import annotations

import os

from gpuleash.leash.channel import say

DIRECTORY = os.fsencode(os.path.dirname(os.path.abspath(__file__)))


def for_every_python(environment: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """Returns an environment in which each Python calls `close_gpu_in_forks` as it starts."""
    if b":" in DIRECTORY:
        say("forks will keep the GPU: gpuleash is installed under a path with a colon, which PYTHONPATH cannot hold.")
        return environment
    before = environment.get(b"PYTHONPATH")
    entries = before.split(b":") if before else []  # An empty entry would mean the current directory.
    path = [DIRECTORY, *(entry for entry in entries if entry != DIRECTORY)]
    return environment | {b"PYTHONPATH": b":".join(path)}
