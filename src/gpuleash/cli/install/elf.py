"""The Slurm release that a plugin was built for, read from the file without loading it."""

from __future__ import annotations

import struct

SHT_DYNSYM = 11
SYMBOL = b"plugin_version\0"  # SPANK_PLUGIN sets it to SLURM_VERSION_NUMBER.


def plugin_release(image: bytes) -> str | None:
    """None for anything but a whole 64-bit plugin. Slurm runs on no 32-bit machine."""
    if not image.startswith(b"\x7fELF\x02"):
        return None
    order = "<" if image[5:6] == b"\x01" else ">"
    try:
        table, size, count = struct.unpack_from(f"{order}Q10xHH", image, 0x28)
        # Of each section: type, address, offset, size and link.
        sections = [struct.unpack_from(f"{order}4xI8xQQQI", image, table + index * size) for index in range(count)]
        _, _, start, length, link = next(section for section in sections if section[0] == SHT_DYNSYM)
        for name, index, value in struct.iter_unpack(f"{order}I2xHQ8x", image[start : start + length]):
            if image.startswith(SYMBOL, sections[link][2] + name):
                _, address, offset, _, _ = sections[index]
                return release_name(struct.unpack_from(f"{order}I", image, offset + value - address)[0])
    except (struct.error, IndexError, StopIteration, OverflowError):
        pass
    return None


def release_name(number: int) -> str:
    """Slurm loads a plugin only if these two parts match its own."""
    return f"{number >> 16}.{number >> 8 & 0xFF:02}"
