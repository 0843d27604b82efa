"""The prefix that the hooks are installed under, for a command that is installed elsewhere."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Iterator

from gpuleash.node import slurmconf

INSTALLED = ("/lib/gpuleash/spank_gpuleash.so", "/libexec/gpuleash/epilog", "/libexec/gpuleash/prolog")


def find(slurm_conf: str) -> str | None:
    """The prefix of the first plugin or script of gpuleash's that Slurm's files name, directly or by a link."""
    with contextlib.suppress(OSError):
        for path in map(os.path.realpath, _named_files(slurm_conf)):
            for ending in INSTALLED:
                if path.endswith(ending):
                    return path.removesuffix(ending) or "/"
    return None


def _named_files(slurm_conf: str) -> Iterator[str]:
    directory, values = os.path.dirname(slurm_conf), slurmconf.read(slurm_conf)
    for pattern in (*values.get("epilog", ()), *values.get("prolog", ())):
        yield from sorted(glob.glob(os.path.join(directory, pattern)))
    plugstack = values.get("plugstackconfig", ["plugstack.conf"])[-1]
    for line in slurmconf.lines(os.path.join(directory, plugstack)):
        yield from (word for word in line.text.split()[1:2] if word.startswith("/"))
