"""End what finished steps and jobs have left on this node.

Without root it ends only your own processes, and only of jobs that the controller confirms are over.
It never drains the node. It exits 1 if something that should be gone is still there.

With --orphans it also ends your GPU holders whose parent is gone, with the launcher above them: a killed server's
engine, or a dead kernel's pool. It keeps to the job that you name or run it from, and to CUDA_VISIBLE_DEVICES. It never
asks a question. An orphan that may be a healthy run goes only for --pid or --yes: one that works, ignores SIGHUP, is
under a daemon, or whose GPU cannot be told. Root, outside a job, has to name all but forks that are blocked for good.
With --gpu it exits 1 if it leaves an orphan that may be on that GPU.
"""

from __future__ import annotations

import argparse
import os

from gpuleash import text
from gpuleash.cli import advice, by_hand
from gpuleash.cli.outcome import BAD_INPUT, Refusal
from gpuleash.cli.reap.choice import Choice
from gpuleash.hooks import table
from gpuleash.model import TASK_BITS, Request
from gpuleash.node import proc, records

EXAMPLES = """\
  gpuleash reap --dry-run             say what would be ended
  gpuleash reap --job 41              end only what job 41 left
  gpuleash reap --orphans --gpu 0     also end my idle orphans on nvidia-smi's GPU 0
  gpuleash reap --orphans --job 41    also end my idle orphans in running job 41, from anywhere on its node
  gpuleash reap --orphans --pid 4242  end that orphan, and all below it, even if it is working
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--job", metavar="ID", type=_job, help="attend only to this job")
    parser.add_argument("--orphans", action="store_true", help="also end your orphaned GPU holders in this job")
    parser.add_argument("--gpu", metavar="N", type=_number, help="with --orphans: only those on nvidia-smi's GPU N")
    parser.add_argument(
        "--pid",
        metavar="PID",
        type=_number,
        action="append",
        default=[],
        help="with --orphans: only this one and all below it. It can be repeated",
    )
    parser.add_argument("--yes", action="store_true", help="with --orphans: also those that may be healthy runs")
    parser.add_argument("--force", action="store_true", help="act under Mode=audit and Mode=warn too")
    parser.add_argument("--dry-run", action="store_true", help="say what would be ended, and change nothing")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    options = {"only_job": args.job, "force": args.force, "dry_run": args.dry_run}
    if not args.orphans:
        if args.gpu is not None or args.pid or args.yes:
            raise Refusal("--gpu, --pid and --yes say which orphans to end, so they need --orphans", BAD_INPUT)
        hook = by_hand.from_here(table.REAP, **options)
        return by_hand.sweep(hook, args.json, remark=lambda result: by_hand.Remarks(advice.lines(result)))
    # A pid says all that is needed, wherever it is typed.
    job = args.job or (None if args.pid else _own_job())
    request = Request(uid=os.getuid(), job=job, pids=frozenset(args.pid), yes=args.yes)
    choice = Choice(request, args.gpu)
    hook = by_hand.from_here(table.REAP_ORPHANS, request=request, **options)
    return by_hand.sweep(hook, args.json, choice.settle, choice.remarks)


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


def _number(typed: str) -> int:
    if not (typed.isascii() and typed.strip().isdigit() and len(typed) < 10):
        raise argparse.ArgumentTypeError(
            f"'{text.printable(typed)}' is not one whole number, as `gpuleash status` shows"
        )
    return int(typed)
