"""End what finished steps and jobs have left on this node.

Without root it ends only your own processes, and only of jobs that the controller confirms are over.
It never drains the node. It exits 1 if something that should be gone is still there.

With --orphans it also ends your own GPU holders whose parent is gone, in the job that you run it from: a killed
server's engine, or a dead kernel's pool, but a nohup run too. Outside any job, it ends those of no job.
"""

from __future__ import annotations

import argparse
import os

from gpuleash import text
from gpuleash.cli import by_hand
from gpuleash.cli.outcome import BAD_INPUT, Refusal
from gpuleash.hooks import table as moments
from gpuleash.model import TASK_BITS
from gpuleash.node import proc, records

EXAMPLES = """\
  gpuleash reap --dry-run   say what would be ended
  gpuleash reap --job 41    end only what job 41 left
  gpuleash reap --orphans   inside a job: also end my orphaned GPU holders
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--job", metavar="ID", type=_job, help="attend only to this job")
    parser.add_argument("--orphans", action="store_true", help="also end your orphaned GPU holders in this job")
    parser.add_argument("--dry-run", action="store_true", help="say what would be ended, and change nothing")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    moment = by_hand.moment(moments.REAP, only_job=args.job, dry_run=args.dry_run)
    if args.orphans:
        moment = moment.but(kind=moments.REAP_ORPHANS, orphans_of=(os.getuid(), _own_job()))
    return by_hand.sweep(moment, args.json)


def _own_job() -> int | None:
    """A shell's SLURM_JOB_ID may be stale, or set by hand. Its mark is not."""
    if step := records.load().steps.get((proc.mark_of(os.getpid()) or 0) >> TASK_BITS):
        return step.job
    try:
        return text.job_id(os.environ["SLURM_JOB_ID"]) if os.environ.get("SLURM_JOB_ID") else None
    except ValueError as error:
        raise Refusal(f"SLURM_JOB_ID: {error}", BAD_INPUT) from None


def _job(typed: str) -> int:
    try:
        return text.job_id(typed)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
