"""A decision as people and the log see it. Nothing here bears on the decision itself."""

from __future__ import annotations

import contextlib
import pwd
from collections.abc import Iterable, Sequence
from typing import Any

from gpuleash.model import Decision, Snapshot, gpu_numbers
from gpuleash.node import deadline, proc
from gpuleash.report.words import why
from gpuleash.text import decode

SECONDS = 1.0  # A command line can block on a wedged process, and a user's name on the directory service.
MOST_COMMAND_CHARS = 300

Entry = dict[str, Any]  # docs/log.md lists the fields.

_names: dict[int, str | None] = {}


def _look_up(uids: Iterable[int]) -> None:
    def look_up(uid: int) -> None:
        with contextlib.suppress(KeyError):
            _names[uid] = pwd.getpwuid(uid).pw_name

    missing = list(set(uids) - _names.keys())
    _names.update(dict.fromkeys(missing))
    deadline.each(look_up, missing, SECONDS)


def user_name(uid: int, snapshot: Snapshot) -> str | None:
    _look_up([uid])
    return _names[uid] or snapshot.slurms_name_for(uid)


def describe(decisions: Sequence[Decision], snapshot: Snapshot) -> list[Entry]:
    _look_up(decision.process.uid for decision in decisions)
    entries = [_entry(decision, snapshot) for decision in decisions]
    readable = [entry for entry, decision in zip(entries, decisions) if not decision.process.unseen]
    if readable:
        _add_details(readable)
    return entries


def _entry(decision: Decision, snapshot: Snapshot) -> Entry:
    process, step, now = decision.process, decision.step, proc.now()
    answer = snapshot.answers.get(decision.job or 0)
    job = snapshot.records.job(decision.job or 0, step.node if step else "")
    evidence = {
        "mark": f"{process.mark:x}" if process.mark else None,
        "slurmstepd": step.stepd[0] if step and step.id in snapshot.live else None,
        "step_ended_seconds_ago": round(now - step.ended, 2) if step and step.ended else None,
        "epilog_seconds_ago": round(now - job.ended, 2) if job and job.ended else None,
        "controller": answer.state if answer else None,
        "environment_job": process.job,
        "unreadable": process.unseen or None,
    }
    return {
        "action": decision.action,
        "row": decision.evidence,
        "reason": decision.reason,
        "why": why(decision, snapshot),
        "pid": process.pid,
        "start": process.start,
        "ppid": process.ppid,
        "uid": process.uid,
        "user": user_name(process.uid, snapshot),
        "job": decision.job,
        "array": snapshot.array_of(decision.job),
        "jobs": list(decision.jobs),
        "step": step.name if step else None,
        "name": process.name,
        "program": process.program and clean(process.program),
        "script": process.script and clean(process.script),
        "command": None,
        "age_seconds": round(now - process.started) if process.start else None,
        "rss_mib": None,
        "devices": sorted(process.devices),
        "gpus": gpu_numbers(decision.pins if process.devices else ()),
        "evidence": {key: value for key, value in evidence.items() if value is not None},
    }


def clean(text: str) -> str:
    """Bytes that are not UTF-8 arrive as lone surrogates, which strict JSON readers refuse."""
    return decode(text.encode("utf-8", "surrogateescape"))


def get_ready() -> None:
    """Importing psutil takes as long as describing a hundred processes."""
    with contextlib.suppress(ImportError):
        import psutil  # noqa: F401


def _add_details(entries: list[Entry]) -> None:
    try:
        import psutil
    except ImportError:
        return

    def add(entry: Entry) -> None:
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(entry["pid"])
            details = {
                "rss_mib": round(process.memory_info().rss / (1 << 20), 1),
                "command": clean(" ".join(process.cmdline())[:MOST_COMMAND_CHARS]),
            }
            if proc.is_alive(entry["pid"], entry["start"]):
                entry.update(details)

    deadline.each(add, entries, SECONDS)
