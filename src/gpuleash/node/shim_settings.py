"""The part of the settings that the shim needs, in a form that it need not parse."""

from __future__ import annotations

from gpuleash.node.records import ROOT, BadRecord, read_fields, write_fields
from gpuleash.settings import Settings

ANYONE = "*"


def write(stamps: dict[str, str], chosen: Settings) -> None:
    """`stamps` are those of the settings files, from before `chosen` was read from them."""
    wanted = {}
    for number, (place, own_stamp) in enumerate(stamps.items()):
        wanted[f"file.{number}"] = f"{own_stamp} {place}"
    for partition, own in {"": chosen, **chosen.partitions}.items():
        wanted[f"in.{partition}"] = f"{own.mode} {own.reap_at} {_wait_ms(own)}"
        wanted[f"exempt.{partition}"] = _exempt_users(own)
    if not _is_written(wanted):
        write_fields(f"{ROOT}/shim", **wanted)


def _wait_ms(settings: Settings) -> int:
    return int((settings.grace_seconds + settings.kill_wait_seconds) * 1000)


def _exempt_users(settings: Settings) -> str:
    """Whose tasks may be exempt. Any task may yet exec an exempt program, and its death signal would outlast that."""
    return ANYONE if settings.exempt_programs else ",".join(settings.exempt_users)


def _is_written(wanted: dict[str, str]) -> bool:
    try:
        return wanted.items() <= read_fields(f"{ROOT}/shim").items()
    except (OSError, BadRecord):
        return False
