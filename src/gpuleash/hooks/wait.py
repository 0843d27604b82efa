"""Who has to wait for a leftover, and for how long. Only work that needs the memory which it pins."""

from __future__ import annotations

from gpuleash.hooks import table
from gpuleash.kill import owner
from gpuleash.kill.loop import HOPELESS_SECONDS, is_coming
from gpuleash.kill.timing import TERM_TO_KILL_SECONDS
from gpuleash.model import NEVER, TERM, Decision, Signal, Snapshot, gpu_numbers
from gpuleash.scan import gpus

REST_SECONDS = 5.0  # The longest that an Epilog waits for what pins nothing.
SERIAL_SECONDS = 2.0  # Under PrologFlags=Serial, a hook that waits keeps every other job's Prolog waiting.
MARGIN_SECONDS = 5.0  # Of Slurm's patience, for the site's other scripts.
TELL_SECONDS = 0.5  # Of the shim's wait, for one more scan and to tell the user.


def latest_release(snapshot: Snapshot) -> float:
    """Returns when the caller goes on, whatever is left.

    After a Prolog, the job's first step does the rest of the waiting.
    """
    hook, site = snapshot.hook, snapshot.site
    if hook.opens_job:
        seconds = SERIAL_SECONDS if site.serial else _well_within(site.srun_patience)
        return hook.time + min(seconds, _well_within(site.prolog_timeout))
    if hook.closes_job:
        chosen = snapshot.settings.of_partition(None)
        seconds = REST_SECONDS if site.serial else chosen.grace_seconds + chosen.kill_wait_seconds + HOPELESS_SECONDS
        return hook.time + min(seconds, _well_within(site.epilog_timeout))
    return hook.time + max(hook.limit - TELL_SECONDS, hook.limit / 2) if hook.closes_step else NEVER


def _well_within(slurms_limit: float) -> float:
    return max(slurms_limit - MARGIN_SECONDS, slurms_limit / 2)


def is_in_the_way(signal: Signal, snapshot: Snapshot) -> bool:
    """Returns whether the hook's caller waits for the leftover that this signal is planned for."""
    leftover, waits_for = signal.leftover, snapshot.hook.waits_for
    if not is_coming(signal):
        return False
    if waits_for == table.ON_ITS_GPUS:
        return may_pin(leftover, snapshot) and gpus.is_on_the_callers_gpus(leftover, snapshot)
    if waits_for == table.PINNING:
        return may_pin(leftover, snapshot)
    if waits_for == table.PINNING_OR_DUE:
        return _holds_up_an_epilog(signal, snapshot)
    return waits_for == table.EVERYTHING


def may_soon_free_its_gpus(spared: Decision, nvml_is_awaited: bool, snapshot: Snapshot) -> bool:
    """Returns whether a process that gets no signal, as things stand, is worth a wait all the same.

    One that is in use may turn out not to be, once NVML has answered. One of no known job may be exiting.
    """
    if spared.use:
        return nvml_is_awaited and bool(spared.pins)
    in_time = snapshot.now < snapshot.hook.time + spared.settings.kill_wait_seconds
    is_nobodys = spared.job is None and spared.settings.mode == "enforce"
    return is_nobodys and spared.process.exiting and bool(spared.pins) and in_time


def _holds_up_an_epilog(signal: Signal, snapshot: Snapshot) -> bool:
    leftover, hook, now = signal.leftover, snapshot.hook, snapshot.now
    if leftover.step and leftover.ended != owner.JOB:  # It is on a GPU that is still its job's.
        return False
    if may_pin(leftover, snapshot) and not _may_only_see_running_jobs(leftover, snapshot):
        return not snapshot.site.serial or now < hook.time + SERIAL_SECONDS
    sigterm, until = snapshot.note(leftover.process, TERM), hook.time + REST_SECONDS
    about_to_go = signal.due < until or (sigterm is not None and now < sigterm.time + TERM_TO_KILL_SECONDS)
    return leftover.job == hook.job and about_to_go and now < until


def _may_only_see_running_jobs(leftover: Decision, snapshot: Snapshot) -> bool:
    """Returns whether NVML does not list it, and it pins only GPUs that running jobs have, whose memory that may well
    be.
    """
    pinned = set(gpu_numbers(leftover.pins))
    if snapshot.memory is None or not pinned or gpus.where_listed(leftover.process, snapshot):
        return False
    taken = [gpus.given_to_job(job, snapshot) or () for job in owner.running_jobs(snapshot)]
    return pinned.isdisjoint(gpus.given_to_job(leftover.job, snapshot) or ()) and not pinned.difference(*taken)


def may_pin(leftover: Decision, snapshot: Snapshot) -> bool:
    """One that cannot be read may, unless NVML explains all the memory that is in use."""
    if leftover.process.unseen and not leftover.process.devices:
        memory = snapshot.memory
        return memory is None or bool(memory.unexplained or memory.unread) or leftover.process.pid in memory.listed
    return bool(leftover.pins)
