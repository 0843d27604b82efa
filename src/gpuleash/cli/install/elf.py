"""The Slurm release that a plugin was built for, read from the file without loading it."""

from __future__ import annotations

import io
from typing import Any

SYMBOL = "plugin_version"  # SPANK_PLUGIN sets it to SLURM_VERSION_NUMBER.


def plugin_release(image: bytes) -> str | None:
    """None for anything but a whole plugin."""
    from elftools.elf.elffile import ELFFile

    try:
        plugin = ELFFile(io.BytesIO(image))
        table: Any = plugin.get_section_by_name(".dynsym")
        (symbol,) = table.get_symbol_by_name(SYMBOL)
        (offset,) = plugin.address_offsets(symbol["st_value"], 4)
        return release_name(int.from_bytes(image[offset : offset + 4], "little" if plugin.little_endian else "big"))
    except Exception:  # On a damaged file, pyelftools raises much besides its own ELFError.
        return None


def release_name(number: int) -> str:
    """Slurm loads a plugin only if these two parts match its own."""
    return f"{number >> 16}.{number >> 8 & 0xFF:02}"
