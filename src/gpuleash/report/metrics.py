"""The Prometheus textfile. It is its own store of counters, and no label holds a user's text."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpuleash import __version__
from gpuleash.model import Settings, gpu_numbers
from gpuleash.node import records, trust

MOST_BYTES = 1 << 20
OPENING = "# HELP gpuleash_"
LABEL = r'[a-z]+="[\w.+-]+"'
SAMPLE = re.compile(rf"^(\w+(?:\{{{LABEL}(?:,{LABEL})*\}})?) (\d{{1,20}})\n", re.MULTILINE)
OUTCOMES = ("ended", "finished", "would-end", "left")
FAMILIES = {
    "gpuleash_info": "Always 1. The labels give the version, Mode, Scope, and whether Slurm loads the plugin.",
    "gpuleash_leaks_total": "Times that a step, a job or a user left processes behind, by what became of them.",
    "gpuleash_leaked_processes_total": "Processes in those leaks, by what became of them.",
    "gpuleash_signals_total": "Signals sent.",
    "gpuleash_reclaimed_bytes_total": "GPU memory that came back, by the N of /dev/nvidiaN.",
    "gpuleash_drains_total": "Times that gpuleash drained this node.",
    "gpuleash_notices_total": "Times that something could not be read, written or asked. The log says what.",
    "gpuleash_leftover_holders": "Processes that have outlived their task, step or job, and have a GPU open now.",
    "gpuleash_survivors": "Processes that still have a GPU open after SIGKILL.",
    "gpuleash_unowned_holders": "Users' processes that have a GPU open, and that no job is known to have started.",
    "gpuleash_trespassing_jobs": "Running jobs that are on a GPU that they were not given.",
    "gpuleash_unreadable_processes": "Processes that could not be read, and so may have a GPU open.",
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


def info(chosen: Settings, plugin_loads: bool | None) -> str:
    """Returns the name of the gauge that says what this node runs, with its labels."""
    plugin = {True: "yes", False: "no", None: "unknown"}[plugin_loads]
    return f'info{{version="{__version__}",mode="{chosen.mode}",scope="{chosen.scope}",plugin="{plugin}"}}'


def update(path: str, events: Sequence[Mapping[str, Any]], gauges: Mapping[str, float]) -> None:
    """Add these events to the file. Raises OSError."""
    gpus = (f'gpuleash_reclaimed_bytes_total{{gpu="{gpu}"}}' for gpu in gpu_numbers(set(os.listdir("/dev"))))
    zeros = dict.fromkeys([*ZEROS, *gpus], 0)
    # Only root can open the lock, so no user can hold it.
    lock = os.open(f"{records.directory(create=True)}/metrics.lock", os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        series = zeros | _stored(path)
        for event in events:
            for name, amount in _counts(event):
                series[name] = series.get(name, 0) + amount
        replaced = {f"gpuleash_{name}".partition("{")[0] for name in gauges}  # Their labels may have changed.
        series = {name: value for name, value in series.items() if name.partition("{")[0] not in replaced}
        series.update((f"gpuleash_{name}", int(value)) for name, value in gauges.items())
        trust.replace(path, _render(series).encode())
    finally:
        os.close(lock)


def _stored(path: str) -> dict[str, int]:
    """The series in the file. It is about to be replaced, so this raises OSError if it is something else."""
    try:
        plain = stat.S_ISREG(os.lstat(path).st_mode)
    except FileNotFoundError:
        return {}
    if not plain:
        raise OSError(errno.EPERM, "it is not a plain file. Give MetricsFile a name of its own")
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        believed = not trust.writable_by_users(os.fstat(file.fileno()))
        text = file.read(MOST_BYTES).decode("ascii", "replace")
    # A power cut can leave a file of NULs, or only its start.
    if not OPENING.startswith(text.strip("\0\n")[: len(OPENING)]):
        raise OSError(errno.EEXIST, "it holds something other than gpuleash's metrics. Remove it, or name another")
    # One malformed line would make node_exporter drop the whole file.
    return {name: int(value) for name, value in SAMPLE.findall(text)} if believed else {}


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
