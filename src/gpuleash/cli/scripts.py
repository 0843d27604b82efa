"""The installed scripts when slurmd is not running them as its Prolog or Epilog. That proves nothing of a job."""

from __future__ import annotations

import argparse
import os
import sys

from gpuleash.cli import by_hand
from gpuleash.cli.outcome import BAD_INPUT, FAILED
from gpuleash.hooks import table as moments
from gpuleash.hooks.sweep import Sweep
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
            return by_hand.sweep(
                by_hand.moment(moments.HEALTH if script == "health" else moments.REAP, dry_run=dry_run)
            )
        if not os.environ.get("SLURM_JOB_ID"):
            parser.error("set SLURM_JOB_ID to the job to clean up after. For all finished jobs, use `gpuleash reap`")
        moment = by_hand.moment(moments.REAP, only_job=job_id(os.environ["SLURM_JOB_ID"]), dry_run=dry_run)
        return by_hand.sweep(moment, refusal=_unless_over)
    except ValueError as error:
        parser.error(f"SLURM_JOB_ID: {error}")
    except SettingsError as error:
        print(f"gpuleash: {error}", file=sys.stderr)
        return BAD_INPUT


def _unless_over(sweep: Sweep) -> str | None:
    observer = sweep.survey.observer
    snapshot = observer.read_records(observer.known)
    job = snapshot.moment.only_job or 0
    if steps := snapshot.live_steps(job):
        why = f"its step {steps[0].name} is running on this node"
    else:
        observer.known = sweep.survey.inquiry.ask({job}, set(), observer.known)
        answer, record = observer.known.answers.get(job), snapshot.records.job(job)
        # A requeued job has had an Epilog too, so the controller's word outweighs the record.
        if (answer and answer.over) or (record and record.ended and (not answer or answer.state == "COMPLETING")):
            return None
        why = f"the controller says that it is {answer.state}" if answer else "the controller gives no answer"
    return f"job {job} is not known to be over, so nothing was ended: {why}"
