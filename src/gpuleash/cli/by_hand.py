"""A sweep that a person, a timer or the health check starts: what it knows of the node, and what it prints."""

from __future__ import annotations

import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator

from gpuleash import settings
from gpuleash.cli.outcome import FAILED, OK
from gpuleash.hooks.attendant import Result
from gpuleash.hooks.sweep import Sweep
from gpuleash.hooks.table import Kind, Moment
from gpuleash.node import deadline, proc, records, settings_file
from gpuleash.node.deadline import Caller
from gpuleash.node.gpus import label
from gpuleash.report.describe import Entry
from gpuleash.report.words import VERBS, owner_name
from gpuleash.scan.observer import Observer
from gpuleash.text import printable, processes

JSON_VERSION = 1
OTHER_VERBS = {"spare": "spared", "report": "spared", "cannot-see": "cannot see"}


def moment(kind: Kind, **facts: object) -> Moment:
    node = os.environ.get("SLURMD_NODENAME") or records.load(only_job=0).node or os.uname().nodename.partition(".")[0]
    return Moment(kind=kind, time=proc.now(), node=node, only_uid=os.geteuid() or None).but(**facts)


def sweep(now: Moment, as_json: bool = False, refusal: Callable[[Sweep], str | None] = lambda sweep: None) -> int:
    """Sweep under a deadline, print the result and return the exit code. Raises SettingsError."""
    chosen, dry_run = settings_file.load(node=now.node), now.dry_run

    def work(caller: Caller) -> int:
        result = Result([], [], 0)
        if now.kind.resumes and not dry_run:
            records.note_run(now.kind.name)
        if not chosen.is_off:
            prepared = Sweep(Observer(now, chosen), caller)
            if message := refusal(prepared):
                print(f"gpuleash: {message}", file=sys.stderr, flush=True)
                return FAILED
            result = prepared.run()
        caller.allow(settings.MOST_SECONDS)  # The reader may be a pager.
        if as_json:
            document = {"version": JSON_VERSION, "mode": chosen.mode, "dry_run": dry_run}
            print(json.dumps(document | {"processes": result.entries, "events": result.events}, indent=2), flush=True)
        else:
            print("\n".join(_lines(result, chosen.mode)), flush=True)
        return FAILED if result.left else OK

    code = deadline.run(lambda caller: _shown(work, caller))
    if code is None:
        print("gpuleash: the sweep was killed or passed its deadline, and gave up", file=sys.stderr)
    return FAILED if code is None else code


def _shown(work: Callable[[Caller], int], caller: Caller) -> int:
    try:
        return work(caller)
    except BrokenPipeError:
        return FAILED
    except Exception:
        traceback.print_exc()
        return FAILED


def _lines(result: Result, mode: str) -> Iterator[str]:
    """Like processes share a line."""
    if mode == "off" and not result.entries:
        yield f"Mode=off in {settings_file.path()}, so nothing was done."
        return
    groups: dict[tuple[object, ...], list[Entry]] = {}
    for entry in result.entries:
        alike = (*(entry[key] for key in ("outcome", "reason", "job", "step", "uid", "name")), *entry["devices"])
        groups.setdefault(alike, []).append(entry)
    for first, *others in groups.values():
        verb = VERBS[first["outcome"]] if first["outcome"] else OTHER_VERBS[first["action"]]
        facts = [
            f"pid {first['pid']}{' and more' * bool(others)}",
            first["name"],
            f"user {first['user'] or first['uid']}",
        ]
        facts += [label(set(first["devices"]))] if first["devices"] else []
        subject = f"{processes(1 + len(others))} of {owner_name(first['job'], first['step'])}"
        yield printable(f"{verb} {subject} ({', '.join(facts)}): {first['why']}")
    yield from (event["message"] for event in result.events if event["event"] not in ("leak", "signal"))
    if not any(entry["outcome"] for entry in result.entries):
        yield "Nothing to end."
    elif mode in ("audit", "warn") and not any(event["event"] == "signal" for event in result.events):
        yield f"Mode={mode} in {settings_file.path()}, so nothing was signalled."
