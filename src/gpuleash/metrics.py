"""The Prometheus textfile. It is its own store of counters, and no label holds a user's text."""

from __future__ import annotations

import fcntl
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpuleash import records, trust

MOST_BYTES = 1 << 20
OUTCOMES = ("ended", "finished", "would-end", "left")
FAMILIES = {
    "gpuleash_leaks_total": "Times that a step, a job or a user left processes behind, by what became of them.",
    "gpuleash_leaked_processes_total": "Processes in those leaks, by what became of them.",
    "gpuleash_signals_total": "Signals sent.",
    "gpuleash_reclaimed_bytes_total": "GPU memory that came back, by the N of /dev/nvidiaN.",
    "gpuleash_drains_total": "Times that gpuleash drained this node.",
    "gpuleash_notices_total": "Times that something could not be read, written or asked. The log says what.",
    "gpuleash_survivors": "GPU holders that outlive SIGKILL.",
    "gpuleash_unowned_holders": "Ordinary users' GPU holders that no job is known to have started.",
    "gpuleash_unreadable_processes": "Suspects that could not be read.",
    "gpuleash_last_health_timestamp_seconds": "When gpuleash health last ran.",
}
# increase() misses the first rise of a series that was not there before.
ZEROS = [
    *(
        f'gpuleash_{name}_total{{outcome="{outcome}"}}'
        for name in ("leaks", "leaked_processes")
        for outcome in OUTCOMES
    ),
    *(f'gpuleash_signals_total{{signal="{name}"}}' for name in ("SIGTERM", "SIGKILL")),
    *("gpuleash_drains_total", "gpuleash_notices_total", "gpuleash_survivors"),
]


def update(path: str, events: Sequence[Mapping[str, Any]], gauges: Mapping[str, float]) -> None:
    # Only root can open the lock, so no user can hold it.
    lock = os.open(f"{records.directory(create=True)}/metrics.lock", os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        series = dict.fromkeys(ZEROS, 0) | dict(_stored(path))
        for event in events:
            for name, amount in _counts(event):
                series[name] = series.get(name, 0) + amount
        series.update((f"gpuleash_{name}", int(value)) for name, value in gauges.items())
        trust.replace(path, _render(series).encode())
    finally:
        os.close(lock)


def _stored(path: str) -> Iterator[tuple[str, int]]:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            info = os.fstat(file.fileno())
            text = file.read(MOST_BYTES) if stat.S_ISREG(info.st_mode) and not trust.writable_by_users(info) else b""
    except OSError:
        return
    for line in text.decode("ascii", "ignore").splitlines():
        name, _, value = line.partition(" ")
        if value.isdigit():
            yield name, int(value)


def _counts(event: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    if event["event"] == "leak":
        yield f'gpuleash_leaks_total{{outcome="{event["outcome"]}"}}', 1
        yield f'gpuleash_leaked_processes_total{{outcome="{event["outcome"]}"}}', event["processes"]
        for gpu, mib in event["reclaimed_mib"].items():
            yield f'gpuleash_reclaimed_bytes_total{{gpu="{gpu}"}}', mib << 20
    elif event["event"] == "signal":
        yield f'gpuleash_signals_total{{signal="{event["signal"]}"}}', len(event["pids"])
    elif event["event"] in ("drain", "notice"):
        yield f"gpuleash_{event['event']}s_total", 1


def _render(series: Mapping[str, int]) -> str:
    lines = []
    for family, meaning in FAMILIES.items():
        if members := sorted(name for name in series if name.partition("{")[0] == family):
            kind = "counter" if family.endswith("_total") else "gauge"
            lines += [f"# HELP {family} {meaning}", f"# TYPE {family} {kind}"]
            lines += [f"{name} {series[name]}" for name in members]
    return "\n".join(lines) + "\n"
