"""Whether the time that gpuleash gives a leftover agrees with Slurm's own times."""

from __future__ import annotations

from gpuleash import settings
from gpuleash.cli.doctor import RECONFIGURE, Findings, error, ok, warning
from gpuleash.cli.doctor.patient import Patient
from gpuleash.node import deadline, slurmconf

UNLIMITED = 65534  # And above. It is Slurm's default for the scripts' timeouts.


def timeouts(patient: Patient) -> Findings:
    if not patient.conf or not (chosen := patient.settings):
        return
    places = {"": chosen}
    for name, own in chosen.partitions.items():
        if _timing(own) != _timing(chosen) and own.mode != "off":
            places[f" in partition {name}"] = own
    for where, own in places.items():
        yield from _kill_wait(patient, own, where)
        yield from _script_timeouts(patient, own, where)
    if not patient.has_cgroups:
        for name, grace_time in _grace_times(patient.conf).items():
            yield from _preemption(patient, chosen.of_partition(name), name, grace_time)


def _timing(chosen: settings.Settings) -> tuple[float, float, bool]:
    return chosen.grace_seconds, chosen.kill_wait_seconds, chosen.mode == "enforce"


def _kill_wait(patient: Patient, chosen: settings.Settings, where: str) -> Findings:
    grace, kill_wait = f"GraceSeconds={chosen.grace_seconds:g}{where}", patient.kill_wait
    if patient.has_cgroups:
        yield ok(f"{grace} does not delay Slurm, which kills all that is left of a step when the step ends")
    elif chosen.grace_seconds < kill_wait:
        yield warning(
            f"{grace} is below Slurm's KillWait={kill_wait}, so a trainer that saves after its "
            "wrapper has died gets less time than Slurm promises",
            f"take GraceSeconds out of {patient.settings_path}, or set it to {kill_wait}",
        )
    else:
        yield ok(f"{grace} gives a process that outlives its step at least Slurm's KillWait={kill_wait}")


def _grace_times(conf: str) -> dict[str, int]:
    """Each partition's GraceTime. PartitionName=DEFAULT sets it for the lines that follow."""
    times, default = {}, "0"
    for pairs in (line.pairs for line in slurmconf.lines(conf)):
        name, seconds = pairs.get("partitionname", ""), pairs.get("gracetime", default)
        if name.upper() == "DEFAULT":
            default = seconds
        elif name and seconds.isdecimal():
            times[name] = int(seconds)
    return times


def _preemption(patient: Patient, chosen: settings.Settings, partition: str, grace_time: int) -> Findings:
    wanted = min(grace_time, settings.MOST_SECONDS)
    if chosen.mode != "off" and chosen.grace_seconds < wanted:
        yield warning(
            f"partition {partition} has GraceTime={grace_time}, which is longer than GraceSeconds="
            f"{chosen.grace_seconds:g}. In enforce mode, a preempted trainer that saves after its wrapper has died "
            "gets only the shorter time",
            f"set `PartitionName={partition} GraceSeconds={wanted}` in {patient.settings_path}",
        )


def _script_timeouts(patient: Patient, chosen: settings.Settings, where: str) -> Findings:
    from gpuleash.hooks import sweep  # It brings all of the hooks' code, which no other check needs.

    waits = chosen.grace_seconds + chosen.kill_wait_seconds
    longest = deadline.FIRST_SECONDS + waits + sweep.SPARE_SECONDS
    own_keys = ("PrologTimeout", "EpilogTimeout")
    for key in dict.fromkeys(key if patient.value(key) else "PrologEpilogTimeout" for key in own_keys):
        limit = patient.seconds(key, UNLIMITED)
        fix = f"set {key}={longest + 1:.0f} or more, {RECONFIGURE}. Or lower GraceSeconds and KillWaitSeconds"
        if limit <= waits:
            yield (error if chosen.mode == "enforce" else warning)(
                f"{key}={limit} is within GraceSeconds + KillWaitSeconds, {waits:g} s{where}. In enforce mode Slurm "
                "would kill a hook that is waiting, and drain the node",
                fix,
            )
        elif limit <= longest:
            message = f"{key}={limit} is within the {longest:g} s that a hook may take{where} on a faulty node"
            yield warning(message, fix)
