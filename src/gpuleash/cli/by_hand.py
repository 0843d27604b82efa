"""A sweep that a person, a timer or the health check starts: what it knows of the node, and what it prints."""

from __future__ import annotations

import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuleash import settings
from gpuleash.cli.outcome import FAILED, OK, Refusal
from gpuleash.hooks import table
from gpuleash.hooks.sweep import Result, Sweep
from gpuleash.model import Hook
from gpuleash.node import deadline, proc, programs, records, settings_file, slurm, slurmconf
from gpuleash.node.gpus import label
from gpuleash.report import metrics
from gpuleash.report.describe import Entry
from gpuleash.report.log import Log
from gpuleash.report.words import VERBS, owner_name
from gpuleash.scan.quick import QuickScan
from gpuleash.text import printable, processes

JSON_VERSION = 1
SRUN_SECONDS = 5.0
OTHER_VERBS = {"spare": "spared", "report": "spared", "cannot-see": "cannot see"}


class Remarks(NamedTuple):
    """What a command adds to the result of its sweep."""

    lines: Sequence[str] = ()
    failed: bool = False


def from_here(hook: Hook, **facts: object) -> Hook:
    """The hook, as this user is calling it now."""
    node = os.environ.get("SLURMD_NODENAME") or records.load(only_job=0).node or os.uname().nodename.partition(".")[0]
    return hook.but(time=proc.now(), node=node, only_uid=os.geteuid() or None, **facts)


def sweep(
    hook: Hook,
    as_json: bool = False,
    prepare: Callable[[Sweep], None] = lambda sweep: None,
    remark: Callable[[Result], Remarks] = lambda result: Remarks(),
) -> int:
    """Sweep under a deadline, print the result and return the exit code. Raises SettingsError.

    `prepare` comes first, and may raise a Refusal. `remark` comes last.
    """
    chosen = settings_file.load(node=hook.node)

    def work(caller: deadline.Caller) -> int:
        result = Result([], [], 0)
        if hook.resumes and not hook.dry_run:
            records.note_run(hook.name)
            _publish_info(chosen, hook)
        if not chosen.is_off:
            prepared = Sweep(QuickScan(hook, chosen, table.looks_at), caller)
            prepare(prepared)
            result = prepared.run()
        caller.allow(settings.MOST_SECONDS)  # The reader may be a pager.
        remarks = remark(result)
        if as_json:
            document = {"version": JSON_VERSION, "mode": chosen.mode, "dry_run": hook.dry_run}
            print(json.dumps(document | {"processes": result.entries, "events": result.events}, indent=2), flush=True)
        else:
            print("\n".join([*_lines(result, chosen.mode, hook), *map(printable, remarks.lines)]), flush=True)
        return FAILED if result.left or remarks.failed else OK

    code = deadline.run(lambda caller: _shown(work, caller))
    if code is None:
        print("gpuleash: the clean-up was killed or passed its deadline, and gave up", file=sys.stderr)
    return FAILED if code is None else code


def _publish_info(chosen: settings.Settings, hook: Hook) -> None:
    """Under Mode=off too, since that is what an admin most needs to see."""
    if not chosen.metrics_file:
        return
    try:
        loads = slurm.loads_the_plugin(slurmconf.locate(records.load(only_job=0).slurm_conf), SRUN_SECONDS)
    except programs.ProgramError:
        loads = None
    log = Log(chosen, hook.node, hook.name)
    log.gauges[metrics.info(chosen, loads)] = 1
    log.publish()


def _shown(work: Callable[[deadline.Caller], int], caller: deadline.Caller) -> int:
    try:
        return work(caller)
    except Refusal as refusal:
        print(f"gpuleash: {refusal}", file=sys.stderr, flush=True)
        return refusal.code
    except BrokenPipeError:
        return FAILED
    except Exception:
        traceback.print_exc()
        return FAILED


def _lines(result: Result, mode: str, hook: Hook) -> Iterator[str]:
    """Like processes share a line."""
    if mode == "off" and not result.entries:
        yield f"Mode=off in {settings_file.path_to_name_for_mode(hook.node)}, so nothing was done."
        return
    groups: dict[tuple[object, ...], list[Entry]] = {}
    for entry in result.entries:
        alike = (*(entry[key] for key in ("outcome", "why", "job", "step", "uid", "name")), *entry["gpus"])
        groups.setdefault(alike, []).append(entry)
    smi_numbers = result.snapshot.smi_numbers if result.snapshot else {}
    yield from (_line(group, smi_numbers) for group in groups.values())
    yield from (event["message"] for event in result.events if event["event"] not in ("leak", "signal"))
    if not any(entry["outcome"] for entry in result.entries):
        yield "Nothing was ended." if result.entries else "Nothing to end."
    elif mode in ("audit", "warn") and not (hook.force or any(event["event"] == "signal" for event in result.events)):
        advice = "" if hook.resumes else " To end them all the same, add --force."
        path = settings_file.path_to_name_for_mode(hook.node)
        yield f"Mode={mode} in {path}, so nothing was signalled.{advice}"


def _line(group: list[Entry], smi_numbers: Mapping[int, int]) -> str:
    first = group[0]
    verb = VERBS[first["outcome"]] if first["outcome"] else OTHER_VERBS[first["action"]]
    facts = [
        f"pid {first['pid']}{' and more' * (len(group) > 1)}",
        first["name"],
        f"user {first['user'] or first['uid']}",
    ]
    if devices := {f"nvidia{gpu}" for gpu in first["gpus"]} or set(first["devices"]):
        facts.append(label(devices, smi_numbers))
    subject = processes(len(group)) + (f" of {owner_name(first['job'], first['step'])}" if first["job"] else "")
    return printable(f"{verb} {subject} ({', '.join(facts)}): {first['why']}")
