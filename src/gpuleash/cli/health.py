"""Clean up the node, then drain it or lift gpuleash's own drain.

Run it from a timer, or as Slurm's HealthCheckProgram through PREFIX/libexec/gpuleash/health. It cleans up after
a killed slurmstepd and a lost Epilog, and returns within a minute. It exits 1 if something that should be gone
is still there.
"""

from __future__ import annotations

import argparse
import os

from gpuleash.cli import by_hand
from gpuleash.cli.outcome import Refusal
from gpuleash.hooks import table
from gpuleash.node import settings_file

EXAMPLES = """\
  sudo gpuleash health
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    if os.geteuid() != 0:
        settings_file.load()
        raise Refusal("health needs root. To end your own leftovers, use `gpuleash reap`")
    return by_hand.sweep(by_hand.from_here(table.HEALTH), args.json)
