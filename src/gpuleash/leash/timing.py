"""How long the leash waits."""

from __future__ import annotations

import math

from gpuleash import settings


def choose(grace: float | None, kill_wait: float | None) -> tuple[float, float]:
    """None means the node's own setting: its admin has matched the grace to Slurm's KillWait."""
    try:
        node = settings.load() if grace is None or kill_wait is None else settings.Settings()
    except settings.SettingsError:  # A user cannot mend the file, and it is no reason to fail their command.
        node = settings.Settings()
    return (
        node.grace_seconds if grace is None else seconds("grace", grace),
        node.kill_wait_seconds if kill_wait is None else seconds("kill_wait", kill_wait),
    )


def seconds(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a finite number of seconds, 0 or more, not {value!r}")
    return float(value)
