"""Whether anything runs `gpuleash health` from time to time. It goes by when that last ran."""

from __future__ import annotations

import os
import time

from gpuleash.cli.doctor import RECONFIGURE, Findings, ago, ok, warning
from gpuleash.cli.doctor.node_setup import NodeSetup
from gpuleash.cli.install import wiring
from gpuleash.node import records

UNIT_DIRECTORIES = [f"/{top}/systemd/system" for top in ("etc", "run", "usr/local/lib", "usr/lib", "lib")]
SYSTEMD_RUNS = "/run/systemd/system"  # What sd_booted(3) looks for.
LATELY_SECONDS = 1800
TIMER = "gpuleash-health.timer"
NEED = "Without it, nothing lifts a drain or cleans up after an Epilog that did not run"


def health(setup: NodeSetup) -> Findings:
    script, patterns = setup.hook("health"), setup.patterns_used("health")
    interval, ran = setup.seconds("HealthCheckInterval", 0), records.last_run("health")
    last_ran = f"last ran {ago(ran)}" if ran else "has not run since this node booted"
    if wiring.names(patterns, script) and interval:
        yield ok(f"HealthCheckProgram runs `gpuleash health` every {interval} s. It {last_ran}")
    elif ran and ran > time.time() - LATELY_SECONDS:  # From the timer, cron, or a loop in a pod.
        yield ok(f"`gpuleash health` {last_ran}")
    elif wiring.names(patterns, script):
        yield warning(
            "HealthCheckInterval is 0, so Slurm never runs `gpuleash health`",
            f"add HealthCheckInterval=300 to {setup.conf}, {RECONFIGURE}",
        )
    else:
        fix = f"add HealthCheckProgram={script} and HealthCheckInterval=300 to slurm.conf, {RECONFIGURE}"
        if sites := wiring.sites_own(patterns):
            fix = f"keep {sites[0]} as HealthCheckProgram, and {beside_another_program()}"
        yield warning(f"`gpuleash health` {last_ran}. {NEED}", f"unless a timer is about to run it, {fix}")


def beside_another_program() -> str:
    """Returns how to run `health` beside NHC. Slurm allows its one HealthCheckProgram 60 s, and it may need most."""
    if not os.path.isdir(SYSTEMD_RUNS):
        return "run `gpuleash health` every five minutes from cron, or from a pod's entry point"
    enable = f"systemctl enable --now {TIMER}"
    if not any(os.path.exists(f"{directory}/{TIMER}") for directory in UNIT_DIRECTORIES):
        enable = f"copy packaging/systemd/gpuleash-health.* from the source to /etc/systemd/system, then {enable}"
    return f"run `gpuleash health` from its timer: {enable}"
