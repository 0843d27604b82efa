"""The installed scripts when slurmd is not running them as its Prolog or Epilog. That proves nothing of a job."""

from __future__ import annotations

import argparse
import os
import sys

from gpuleash.cli import by_hand
from gpuleash.cli.outcome import BAD_INPUT, FAILED, Refusal
from gpuleash.hooks import table
from gpuleash.hooks.sweep import Sweep
from gpuleash.kill import owner
from gpuleash.model import LONG_AGO, JobRun
from gpuleash.settings import SettingsError
from gpuleash.text import job_id

DESCRIPTIONS = {
    "prolog": "End what finished steps and jobs have left on this node, as `gpuleash reap` does.",
    "epilog": "End what one finished job has left on this node. A job that is not known to be over is refused.",
    "health": "`gpuleash health`, for Slurm's HealthCheckProgram, which takes no arguments.",
}


def main(script: str, arguments: list[str]) -> int:
    usage = f"{'SLURM_JOB_ID=41 ' * (script == 'epilog')}{script} [--dry-run]"
    parser = argparse.ArgumentParser(script, usage, DESCRIPTIONS[script], allow_abbrev=False)
    parser.add_argument("--dry-run", action="store_true", help="say what would be ended, and change nothing")
    dry_run = parser.parse_args(arguments).dry_run
    try:
        if script == "health" and os.geteuid() != 0:
            parser.exit(FAILED, "gpuleash: health needs root\n")
        if script != "epilog":
            return by_hand.sweep(by_hand.from_here(table.HEALTH if script == "health" else table.REAP, dry_run=dry_run))
        if not os.environ.get("SLURM_JOB_ID"):
            parser.error("set SLURM_JOB_ID to the job to clean up after. For all finished jobs, use `gpuleash reap`")
        hook = by_hand.from_here(table.REAP, only_job=job_id(os.environ["SLURM_JOB_ID"]), dry_run=dry_run)
        return by_hand.sweep(hook, prepare=_refuse_unless_over)
    except ValueError as error:
        parser.error(f"SLURM_JOB_ID: {error}")
    except SettingsError as error:
        print(f"gpuleash: {error}", file=sys.stderr)
        return BAD_INPUT


def _refuse_unless_over(sweep: Sweep) -> None:
    quick, job = sweep.full.quick, sweep.full.quick.known.hook.only_job or 0
    if steps := quick.read_records(quick.known).live_steps(job):
        why = f"its step {steps[0].name} is running on this node"
    else:
        quick.known = sweep.full.squeue.ask({job}, set(), quick.known)
        answer = quick.known.answers.get(job)
        # A requeued job has had an Epilog too, so it is the job's latest run that has to be over.
        run = JobRun(job=job, during=(answer and answer.started) or LONG_AGO)
        is_waiting = answer is not None and answer.state == "PENDING"
        if not is_waiting and owner.job_ended_at(run, quick.read_records(quick.known)) is not None:
            return
        why = f"the controller says that it is {answer.state}" if answer else "the controller gives no answer"
    raise Refusal(f"job {job} is not known to be over, so nothing was ended: {why}")
