"""The part of the settings that the shim needs, in a form that it need not parse."""

from __future__ import annotations

from gpuleash.node.records import ROOT, BadRecord, read_fields, write_fields
from gpuleash.settings import Settings


def write(stamp: str, chosen: Settings) -> None:
    """`mode` and `grace` are for older shims."""
    wanted = {"settings": stamp, "mode": chosen.mode, "grace": str(int(chosen.grace_seconds * 1000))}
    for partition, own in {"": chosen, **chosen.partitions}.items():
        wanted[f"in.{partition}"] = f"{own.mode} {own.reap_at} {int(own.grace_seconds * 1000)}"
    try:
        if wanted.items() <= read_fields(f"{ROOT}/shim").items():
            return
    except (OSError, BadRecord):
        pass
    write_fields(f"{ROOT}/shim", **wanted)
