"""4. Who has to wait for it? Only work that needs the memory which it pins."""

from __future__ import annotations

from gpuleash.hooks import table as moments
from gpuleash.model import NEVER, TERM, Snapshot, Verdict, gpu_numbers
from gpuleash.rule.finished import MOMENT_SECONDS, Order, pins_memory

REST_SECONDS = 5.0  # The longest that an Epilog waits for what pins nothing.
SERIAL_SECONDS = 2.0  # Under PrologFlags=Serial, a hook that waits keeps every other job's Prolog waiting.
MARGIN_SECONDS = 5.0  # Of srun's patience, for the site's other Prologs.
TELL_SECONDS = 0.25  # Of the shim's wait, to tell the user.


def latest_release(snapshot: Snapshot) -> float:
    """When the caller goes on, whatever is left. After a Prolog, the job's first step does the rest of the waiting."""
    moment, site = snapshot.moment, snapshot.site
    if site.serial and (moment.kind.opens_job or moment.kind.closes_job):
        return moment.time + (SERIAL_SECONDS if moment.kind.opens_job else REST_SECONDS)
    if moment.kind.opens_job:
        return moment.time + max(site.srun_patience - MARGIN_SECONDS, site.srun_patience / 2)
    if moment.kind.closes_job:
        chosen = snapshot.settings.of_partition(None)
        return moment.time + chosen.grace_seconds + chosen.kill_wait_seconds + 2 * REST_SECONDS
    return moment.time + moment.limit - TELL_SECONDS if moment.kind.closes_step else NEVER


def is_in_the_way(order: Order, snapshot: Snapshot) -> bool:
    verdict, moment = order.verdict, snapshot.moment
    waits_for = moment.kind.waits_for
    if waits_for in (moments.NOTHING, moments.EVERYTHING):
        return waits_for == moments.EVERYTHING
    if waits_for == moments.ON_ITS_GPUS:
        return pins(verdict, snapshot) and is_on_its_gpus(verdict.stake, verdict.job, snapshot)
    if waits_for == moments.PINNING:
        return pins(verdict, snapshot)
    if verdict.job in snapshot.running and verdict.reason != "job-over":  # It is on a GPU that is still its job's.
        return False
    if pins(verdict, snapshot):
        return not snapshot.site.serial or snapshot.now < moment.time + SERIAL_SECONDS
    term, until = snapshot.claim(verdict.process, TERM), moment.time + REST_SECONDS
    about_to_go = order.due < until or (term is not None and snapshot.now < term.time + MOMENT_SECONDS)
    return verdict.job == moment.job and about_to_go and snapshot.now < until


def pins(verdict: Verdict, snapshot: Snapshot) -> bool:
    """A supervisor counts as its workers did, because it may be about to start another."""
    if verdict.process.devices:
        return pins_memory(verdict.process, snapshot)
    if verdict.process.unseen:
        return snapshot.pinned != frozenset()
    return bool(verdict.stake) and (snapshot.pinned is None or snapshot.once_pinned)


def is_on_its_gpus(devices: frozenset[str], job: int | None, snapshot: Snapshot) -> bool:
    """Where Slurm or the device does not say which GPU, any may be meant."""
    moment, held = snapshot.moment, set(gpu_numbers(devices))
    step = snapshot.records.steps.get(moment.step or 0)
    wanted = snapshot.site.gpus(step.gpus if step else moment.gpus)
    if wanted is None or (wanted and not held) or wanted & held:
        return True
    # A job that uses GPUs without asking Slurm for them will use the same in its next step.
    record = snapshot.records.job(job)
    given = snapshot.site.gpus(record.gpus if record else "")
    return job == moment.job and given is not None and bool(held - given if held else not given)
