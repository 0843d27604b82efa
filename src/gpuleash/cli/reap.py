"""End what finished steps and jobs have left on this node.

Without root it ends only your own processes, and only of jobs that the controller confirms are over.
It never drains the node. It exits 1 if something that should be gone is still there.
"""

from __future__ import annotations

import argparse

from gpuleash import moments, text
from gpuleash.cli import by_hand

EXAMPLES = """\
  gpuleash reap --dry-run   say what would be ended
  gpuleash reap --job 41    end only what job 41 left
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--job", metavar="ID", type=_job, help="attend only to this job")
    parser.add_argument("--dry-run", action="store_true", help="say what would be ended, and change nothing")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    return by_hand.sweep(moments.REAP, args.job, args.dry_run, args.json)


def _job(typed: str) -> int:
    try:
        return text.job_id(typed)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
