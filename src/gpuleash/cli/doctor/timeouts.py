"""Whether the time that gpuleash gives a leftover agrees with Slurm's own times."""

from __future__ import annotations

from gpuleash import settings
from gpuleash.cli.doctor import RECONFIGURE, Findings, ok, warning
from gpuleash.cli.doctor.node_setup import NodeSetup
from gpuleash.node import deadline, slurmconf


def timeouts(setup: NodeSetup) -> Findings:
    if not setup.conf or not (chosen := setup.settings):
        return
    places = {"": chosen}
    for name, own in chosen.partitions.items():
        if _timing(own) != _timing(chosen) and own.mode != "off":
            places[f" in partition {name}"] = own
    for where, own in places.items():
        yield from _kill_wait(setup, own, where)
        yield from _script_timeouts(setup, own, where)


def _timing(chosen: settings.Settings) -> tuple[float, float]:
    return chosen.grace_seconds, chosen.kill_wait_seconds


def _kill_wait(setup: NodeSetup, chosen: settings.Settings, where: str) -> Findings:
    grace, kill_wait = f"GraceSeconds={chosen.grace_seconds:g}{where}", setup.kill_wait
    if setup.has_cgroups:
        yield ok(f"{grace} does not delay Slurm, which kills all that is left of a step when the step ends")
    elif chosen.grace_seconds < kill_wait:
        yield warning(
            f"{grace} is below Slurm's KillWait={kill_wait}, so a trainer that saves after its "
            "wrapper has died gets less time than Slurm promises",
            f"take GraceSeconds out of {setup.settings_path}, or set it to {kill_wait}",
        )
    else:
        yield ok(f"{grace} gives a process that outlives its step at least Slurm's KillWait={kill_wait}")


def _script_timeouts(setup: NodeSetup, chosen: settings.Settings, where: str) -> Findings:
    from gpuleash.hooks import sweep  # It brings all of the hooks' code, which no other check needs.

    waits = chosen.grace_seconds + chosen.kill_wait_seconds
    longest = deadline.FIRST_SECONDS + waits + sweep.SPARE_SECONDS
    own_keys = ("PrologTimeout", "EpilogTimeout")
    for key in dict.fromkeys(key if setup.value(key) else "PrologEpilogTimeout" for key in own_keys):
        limit = setup.seconds(key, slurmconf.UNLIMITED)
        if limit <= longest:
            yield warning(
                f"{key}={limit} is within the {longest:g} s that a hook may take{where}. A hook stops waiting for "
                "leftovers in time, but Slurm would kill one that hangs on a faulty node, and drain the node",
                f"set {key}={longest + 1:.0f} or more, {RECONFIGURE}",
            )
