"""`doctor --prove`: one job leaks twice. The plugin has to end its step's leak, and the Epilog its script's."""

from __future__ import annotations

import contextlib
import grp
import json
import os
import pwd
import stat
import time

from gpuleash import settings
from gpuleash.cli.doctor import Findings, decoy, error, hooks, machine, ok, queue, trial, warning
from gpuleash.cli.doctor.node_setup import NodeSetup
from gpuleash.cli.doctor.trial import SCRIPT, SCRIPTS_LEAK, STEPS_LEAK, Trial, until
from gpuleash.node import programs, records
from gpuleash.node.slurm import Controller, ControllerError

QUEUE_SECONDS = 40.0  # Longer than the backfill scheduler's default interval.
SCRIPT_SECONDS = 120.0  # For the site's own Prolog or Epilog.
LEAK_SECONDS = 25.0  # An idle leftover gets SIGTERM after 5 s.
SHARED_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # Opening one takes no GPU from anyone.
CLOSED = {"DOWN", "DRAIN", "FAIL", "NOT_RESPONDING", "FUTURE"}
OTHER_FINDINGS = "mend what the other findings name"
SLURMS_NEEDS = f"If jobs here need more, set {', '.join(trial.SITE_CHOICES)} as for sbatch"


class Unproved(Exception):
    """The proof cannot go on. Its arguments are why, and the fix."""


def prove(setup: NodeSetup) -> Findings:
    try:
        chosen, device = _ready(setup)
        with contextlib.closing(Trial(setup, _account(setup, chosen), device)) as job:
            yield from _watch(setup, job, chosen, device)
    except Unproved as failure:
        yield error(f"nothing was proved: {failure.args[0]}", failure.args[1])
    except (programs.ProgramError, ControllerError) as failure:
        yield error(f"the proof's job could not be run: {failure}", f"check that sbatch and srun work. {SLURMS_NEEDS}")
    except OSError as failure:
        yield error(f"the proof could not go on: {failure}", f"run it as root, and {OTHER_FINDINGS}")


def _ready(setup: NodeSetup) -> tuple[settings.Settings, str]:
    """The settings, and the device to hold. No job is submitted that could harm the node or another job."""
    if not setup.conf or not (chosen := setup.settings):
        raise Unproved("slurm.conf or the settings cannot be read", OTHER_FINDINGS)
    if any(finding for script in ("prolog", "epilog") for finding in hooks.runnable(setup, script)):
        raise Unproved("a job would drain this node", OTHER_FINDINGS)
    if not (devices := machine.known_devices(chosen)):
        raise Unproved("this node has no device that a leak could hold", OTHER_FINDINGS)
    if closed := Controller(setup.conf).node(setup.node).flags & CLOSED:
        raise Unproved(f"{setup.node} is {'+'.join(sorted(closed))}, so it starts no job", "`sinfo -R` says why")
    preempts = setup.value("PreemptType", "preempt/none") != "preempt/none"
    if preempts and not all(job.over for job in queue.jobs(setup, f"--nodelist={setup.node}")):
        raise Unproved(f"a new job could preempt one that runs on {setup.node}", "prove it on an idle node")
    return chosen, min(devices, key=lambda device: device not in SHARED_DEVICES)


def _account(setup: NodeSetup, chosen: settings.Settings) -> pwd.struct_passwd | None:
    """None for the caller. Root, where its own job will not do, takes whoever ran sudo, or else nobody."""
    exempt = {entry for each in (chosen, *chosen.partitions.values()) for entry in each.exempt_users}
    barred = setup.value("DisableRootJobs").lower() in ("yes", "true", "1")
    if os.geteuid() != 0 or not (barred or _is_among(pwd.getpwuid(0), exempt)):
        return None
    for name in (os.environ.get("SUDO_USER", ""), "nobody"):
        with contextlib.suppress(KeyError):
            if (account := pwd.getpwnam(name)).pw_uid and not _is_among(account, exempt):
                return account
    raise Unproved("root is exempt, or may run no job", "run it as a user who is not exempt")


def _is_among(account: pwd.struct_passwd, exempt: set[str]) -> bool:
    names = {account.pw_name, str(account.pw_uid)}
    for gid in os.getgrouplist(account.pw_name, account.pw_gid):
        with contextlib.suppress(KeyError):
            names |= {f"@{gid}", f"@{grp.getgrgid(gid).gr_name}"}
    return bool(names & exempt)


def _watch(setup: NodeSetup, job: Trial, chosen: settings.Settings, device: str) -> Findings:
    log, submitted = _Log(chosen.log_file), int(time.time())
    job.submit(exclusive=device not in SHARED_DEVICES)
    _await_start(job, device)
    chosen = chosen.of_partition(job.job.partition)
    if chosen.mode == "off":
        raise Unproved(f"Mode=off for partition {job.job.partition}", "set another Mode, or SBATCH_PARTITION")

    def outcome(leak: int, who: str) -> Findings:
        what = f"the holder of {device} that {'the script' if leak == SCRIPTS_LEAK else 'a step'} of job {job.id} left"
        fix = f"see what {log.path} says of job {job.id}, and {OTHER_FINDINGS}"
        if chosen.mode == "enforce":
            if until(lambda: not job.lives(leak), LEAK_SECONDS):
                yield ok(f"{who} ended {what}")
            else:
                yield error(f"{who} did not end {what}", fix)
        elif not log.is_file():
            unread = f"Mode={chosen.mode}, and {log.path} cannot be read back, so it is not known that {who} logged"
            yield warning(f"{unread} {what}", f"look for job {job.id} where that log goes")
        elif until(lambda: log.condemns(job.id, of_script=leak == SCRIPTS_LEAK), LEAK_SECONDS):
            yield ok(f"Mode={chosen.mode}, and {who} logged that it would end {what}")
        else:
            yield error(f"Mode={chosen.mode}, and {who} did not log {what}", fix)

    why_kept = _why_a_steps_leak_stays(chosen, device)
    if (records.last_run("prolog") or 0) < submitted:
        yield error(f"gpuleash's prolog did not run for job {job.id}", hooks.way_to_be_run(setup, "prolog"))
    if not (marked := job.leak_from_step()):
        yield error(f"the plugin did not track a step of job {job.id}", OTHER_FINDINGS)
    elif setup.has_cgroups:
        yield ok(f"the plugin tracked a step of job {job.id}")
    elif why_kept:
        yield ok(f"the plugin tracked a step of job {job.id}. {why_kept}, its leak is for the Epilog")
    else:
        yield from outcome(STEPS_LEAK, "the plugin")
    if not job.lives(SCRIPTS_LEAK) or job.job.state != "RUNNING":
        raise Unproved(f"job {job.id} or its script's leak was ended too soon", f"see what {log.path} says, and retry")
    before = records.last_run("epilog")
    job.let_go(SCRIPT)
    if not until(lambda: job.job.over, SCRIPT_SECONDS + chosen.grace_seconds):
        raise Unproved(f"job {job.id} is still {job.job.state}", "see what keeps the Epilog, in slurmd's log")
    if records.last_run("epilog") == before:
        yield error(f"gpuleash's epilog did not run for job {job.id}", hooks.way_to_be_run(setup, "epilog"))
    elif setup.has_cgroups:
        yield ok(f"gpuleash's epilog ran for job {job.id}")
        yield ok("with proctrack/cgroup Slurm ends such leaks itself, so this does not show gpuleash ending one")
    elif marked:  # Without a mark, root's leak is nobody's.
        yield from outcome(SCRIPTS_LEAK, "the Epilog")
        if why_kept:
            yield from outcome(STEPS_LEAK, "the Epilog")
    should_stay = chosen.mode != "enforce" and not setup.has_cgroups
    if should_stay and not (job.lives(STEPS_LEAK) and job.lives(SCRIPTS_LEAK)):
        fix = f"see whether {log.path} has a signal for it, or a script of the site's ended it"
        yield warning(f"Mode={chosen.mode} ends nothing, yet something ended a leak of job {job.id}", fix)


def _why_a_steps_leak_stays(chosen: settings.Settings, device: str) -> str:
    """Returns "" if it goes with its step."""
    if chosen.reap_at == "job":
        return "With ReapAt=job"
    return f"With no {decoy.UVM} to hold" if device.startswith("/dev/nvidia") and not os.path.exists(decoy.UVM) else ""


def _await_start(job: Trial, device: str) -> None:
    if not until(lambda: job.job.state != "PENDING", QUEUE_SECONDS):
        why = f"job {job.id} did not start in {QUEUE_SECONDS:g} s, for the reason {job.job.reason}"
        raise Unproved(why, f"try again when the node has room. {SLURMS_NEEDS}")
    until(lambda: job.lives(SCRIPTS_LEAK) or job.job.state not in ("RUNNING", "CONFIGURING"), SCRIPT_SECONDS)
    if not job.lives(SCRIPTS_LEAK):
        why = f"job {job.id} is {job.job.state}, and has made no leak that can be seen from here"
        raise Unproved(why, f"run doctor beside slurmd, see that a job can open {device}, and read slurmd's log")


class _Log:
    """What the log gains from now on."""

    def __init__(self, path: str) -> None:
        self.path, self._before = path, None
        with contextlib.suppress(OSError):
            self._before = os.stat(path)

    def is_file(self) -> bool:
        """A pipe's lines belong to its reader."""
        return self._before is None or stat.S_ISREG(self._before.st_mode)

    def condemns(self, job: int, of_script: bool) -> bool:
        with contextlib.suppress(FileNotFoundError), open(self.path, "rb") as file:
            now = os.fstat(file.fileno())
            if self._before and os.path.samestat(self._before, now) and self._before.st_size <= now.st_size:
                file.seek(self._before.st_size)
            for line in file:
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    event = json.loads(line)
                    if (event["job"], event["step"] == "batch", event["action"]) == (job, of_script, "end"):
                        return True
        return False
