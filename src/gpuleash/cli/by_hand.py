"""A sweep that a person, a timer or the health check starts: what it knows of the node, and what it prints."""

from __future__ import annotations

import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator

from gpuleash import moments, settings
from gpuleash.cli.outcome import FAILED, OK
from gpuleash.moments import Moment
from gpuleash.node import deadline, slurmconf, state
from gpuleash.node.gpus import label
from gpuleash.observe.observer import Observer
from gpuleash.output.describe import Entry
from gpuleash.output.events import VERBS, owner_name
from gpuleash.sweep import Result, Sweep
from gpuleash.text import printable, processes

JSON_VERSION = 1
OTHER_VERBS = {"spare": "spared", "report": "spared", "cannot-see": "cannot see"}


def observe(name: str, chosen: settings.Settings, job: int | None = None, dry_run: bool = False) -> Observer:
    """Take the first look."""
    recorded = state.load()
    node = os.environ.get("SLURMD_NODENAME") or recorded.node or os.uname().nodename.partition(".")[0]
    moment = Moment(name, node=node, job=job, dry_run=dry_run, only_uid=os.geteuid() or None)
    moment.cluster = slurmconf.cluster_name(slurmconf.locate(recorded.slurm_conf))
    if moment.only_uid is not None and name == moments.REAP:  # Without root, only the controller's word counts.
        recorded.jobs.clear()
    observer = Observer(moment, chosen, recorded)
    observer.look()
    return observer


def sweep(
    name: str,
    job: int | None = None,
    dry_run: bool = False,
    as_json: bool = False,
    refusal: Callable[[Sweep, Observer], str | None] = lambda sweep, observer: None,
) -> int:
    """Sweep under the watchdog, print the result and return the exit code. Raises SettingsError."""
    chosen = settings.load()

    def work(allow: Callable[[float], None]) -> int:
        result = Result([], [], 0)
        if name == moments.HEALTH and not dry_run:
            state.note_run(name)
        if chosen.mode != "off":
            observer = observe(name, chosen, job, dry_run)
            prepared = Sweep(observer, allow)
            if message := refusal(prepared, observer):
                print(f"gpuleash: {message}", file=sys.stderr, flush=True)
                return FAILED
            result = prepared.run()
        allow(settings.MOST_SECONDS)  # The reader may be a pager.
        if as_json:
            document = {"version": JSON_VERSION, "mode": chosen.mode, "dry_run": dry_run}
            print(json.dumps(document | {"processes": result.entries, "events": result.events}, indent=2), flush=True)
        else:
            print("\n".join(_lines(result, chosen.mode)), flush=True)
        return FAILED if result.left and chosen.mode == "enforce" and not dry_run else OK

    code = deadline.run(lambda allow: _shown(work, allow))
    if code is None:
        print("gpuleash: the sweep was killed or passed its deadline, and gave up", file=sys.stderr)
    return FAILED if code is None else code


def _shown(work: Callable[[Callable[[float], None]], int], allow: Callable[[float], None]) -> int:
    try:
        return work(allow)
    except BrokenPipeError:
        return FAILED
    except Exception:
        traceback.print_exc()
        return FAILED


def _lines(result: Result, mode: str) -> Iterator[str]:
    """Like processes share a line."""
    if mode == "off":
        yield f"Mode=off in {settings.PATH}, so nothing was done."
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
    elif mode == "audit":
        yield f"Mode=audit in {settings.PATH}, so nothing was signalled."
