"""End what finished steps and jobs have left on this node.

Without root it ends only your own processes, and only of jobs that the controller confirms are over.
It never drains the node. It exits 1 if something that should be gone is still there.

With --orphans it also ends your own GPU holders whose parent is gone, in the job that you name or run it from: a
killed server's engine, or a dead kernel's pool, but a nohup run too. Outside any job, it ends those of no job. Aim it
with --gpu or --pid. On a terminal, it asks before it ends one that is working. For root, outside a job, it ends only
forks that are blocked for good, and what --pid names.
"""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Iterator

from gpuleash import settings, text
from gpuleash.cli import advice, by_hand
from gpuleash.cli.outcome import BAD_INPUT, Refusal
from gpuleash.hooks import table
from gpuleash.hooks.sweep import Result, Sweep
from gpuleash.kill import activity, on_request, rule
from gpuleash.model import END, EXEMPT, TASK_BITS, Decision, Key, Request, Snapshot, gpu_numbers
from gpuleash.node import proc, records
from gpuleash.node.gpus import label
from gpuleash.report.describe import describe

EXAMPLES = """\
  gpuleash reap --dry-run             say what would be ended
  gpuleash reap --job 41              end only what job 41 left
  gpuleash reap --orphans --gpu 0     also end my orphans that pin GPU 0
  gpuleash reap --orphans --job 41    also end my orphans in running job 41, from anywhere on its node
  gpuleash reap --orphans --pid 4242  end that orphan, and all below it
"""
WATCH_SECONDS = 1.0  # To see which orphans are working, before asking about them.


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--job", metavar="ID", type=_job, help="attend only to this job")
    parser.add_argument("--orphans", action="store_true", help="also end your orphaned GPU holders in this job")
    parser.add_argument("--gpu", metavar="N", type=_number, help="with --orphans: only those on this GPU of `status`")
    parser.add_argument(
        "--pid",
        metavar="PID",
        type=_number,
        action="append",
        default=[],
        help="with --orphans: only this one and all below it. It can be repeated",
    )
    parser.add_argument("--force", action="store_true", help="act under Mode=audit and Mode=warn too")
    parser.add_argument("--dry-run", action="store_true", help="say what would be ended, and change nothing")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    options = {"only_job": args.job, "force": args.force, "dry_run": args.dry_run}
    if not args.orphans:
        if args.gpu is not None or args.pid:
            raise Refusal("--gpu and --pid say which orphans to end, so they need --orphans", BAD_INPUT)
        return by_hand.sweep(by_hand.from_here(table.REAP, **options), args.json, advise=_advise)
    # A pid says all that is needed, wherever it is typed.
    job = args.job or (None if args.pid else _own_job())
    request = Request(uid=os.getuid(), job=job, gpu=args.gpu, pids=frozenset(args.pid))
    hook = by_hand.from_here(table.REAP_ORPHANS, request=request, **options)
    asks = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty() and not args.dry_run
    return by_hand.sweep(hook, args.json, lambda sweep: _settle(request, sweep, asks), _advise)


def _settle(request: Request, sweep: Sweep, asks: bool) -> None:
    """Find out which processes the request means, and give the sweep those."""
    watch, full = activity.Watch(), sweep.full
    snapshot = sweep.ask_controller(full.scan())
    if request.gpu is not None:
        _check_gpu(request.gpu)
    if any(process.devices for process in snapshot.processes.values()):
        full.nvml.first()
    snapshot = watch.add_to(full.with_gpu_memory(snapshot))
    decisions = rule.decide(snapshot)
    trees = on_request.choose(request, decisions, snapshot)
    _check_pids(request, trees, snapshot)
    if asks and trees:
        time.sleep(WATCH_SECONDS)
        later = watch.add_to(full.scan())
        sweep.allow(settings.MOST_SECONDS)
        trees = [tree for tree in trees if not _is_working(tree, later) or _user_agrees(tree, later)]
    chosen = frozenset[Key](each.process.key for tree in trees for each in tree)
    hook = full.quick.known.hook.but(request=request.but(chosen=chosen), time=proc.now())
    full.quick.known = full.quick.known.but(hook=hook)


def _check_gpu(gpu: int) -> None:
    present = gpu_numbers(os.listdir("/dev"))
    if gpu not in present:
        there_are = f"It has GPU {', '.join(map(str, present))}" if present else "It has no /dev/nvidia0 or the like"
        raise Refusal(f"this node has no GPU {gpu}. {there_are}", BAD_INPUT)


def _check_pids(request: Request, trees: list[list[Decision]], snapshot: Snapshot) -> None:
    for pid in sorted(request.pids - {each.process.pid for tree in trees for each in tree}):
        process = snapshot.processes.get(pid)
        if process is None or request.uid not in (0, process.uid):
            why = "is not yours" if os.path.exists(f"/proc/{pid}") else "is not there"
        elif not on_request.can_be_named(process, snapshot):
            why = f"is no orphan: what started it is still running. To end it, use `kill {pid}`"
        else:
            why = "holds no GPU, or not the one or in the job that you named"
        raise Refusal(f"nothing was ended, because pid {pid} {why}")


def _is_working(tree: list[Decision], snapshot: Snapshot) -> bool:
    if all(each.action == END or each.evidence == EXEMPT for each in tree):  # The request changes nothing for it.
        return False
    watched = (activity.of(each.process, snapshot) for each in tree if each.process.key in snapshot.activity)
    return any(each.has_worked or each.idle_since == snapshot.now for each in watched)


def _user_agrees(tree: list[Decision], snapshot: Snapshot) -> bool:
    top = next(each for each in tree if all(each.process.ppid != other.process.pid for other in tree))
    command = describe([top], snapshot)[0]["command"] or top.process.name
    on = label(frozenset[str]().union(*(each.pins or each.devices for each in tree)))
    print(text.printable(f"Pid {top.process.pid} is working, on {on}: {command}"), file=sys.stderr)
    print("End it? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _advise(result: Result) -> Iterator[str]:
    """For each of the user's holders that is left, the command that would end it."""
    snapshot = result.snapshot
    if snapshot is None:
        return
    commands = advice.reap_commands([each for each in result.decisions if each.action != END], snapshot)
    by_command: dict[str, list[int]] = {}
    for pid, command in sorted(commands.items()):
        by_command.setdefault(command, []).append(pid)
    for command, pids in by_command.items():
        yield f"To end pid {pids[0]}{f' and {len(pids) - 1} more' if pids[1:] else ''}: {command}"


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
