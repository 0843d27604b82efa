"""Tables and coloured lines for people. Piped or under NO_COLOR they are plain, and a row is always one line."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpuleash.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

UNLIMITED_WIDTH = 1 << 16  # A narrow terminal wraps a row by itself. rich would cut a pid short.


class Styled(NamedTuple):
    text: str
    style: str  # In rich's words, such as "bold red".


def say(*parts: str | Styled) -> None:
    """One line. Like a table's cells, the parts are never read as markup and cannot move the cursor."""
    from rich.text import Text

    _show(Text.assemble(*map(_safe, parts)))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[str], indent: int = 0) -> None:
    """The columns named in `right` are aligned that way. None shows as a dash."""
    from rich.table import Table
    from rich.text import Text

    made = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        made.add_column(heading, justify="right" if heading in right else "left", no_wrap=True)
    for row in rows:
        made.add_row(*(Text(*_safe(cell)) for cell in row))
    _show(made, indent)


def size(mib: float | None) -> str | None:
    if mib is None:
        return None
    if mib >= 1 << 20:
        return f"{mib / (1 << 20):.1f} TiB"
    return f"{mib / 1024:.1f} GiB" if mib >= 10240 else f"{mib:.0f} MiB"


def duration(seconds: int | None) -> str | None:
    """Its two largest units, such as 3h05m."""
    if seconds is None:
        return None
    for large, name, small, small_name in ((86400, "d", 3600, "h"), (3600, "h", 60, "m"), (60, "m", 1, "s")):
        if seconds >= large:
            return f"{seconds // large}{name}{seconds % large // small:02}{small_name}"
    return f"{seconds}s"


def _safe(cell: object) -> tuple[str, str]:
    text, style = cell if isinstance(cell, Styled) else ("-" if cell is None else str(cell), "")
    return printable(text), style


def _show(what: RenderableType, indent: int = 0) -> None:
    from rich.console import Console

    terminal = bool(sys.stdout and sys.stdout.isatty()) and os.environ.get("TERM") not in ("dumb", "unknown")
    coloured = terminal and not os.environ.get("NO_COLOR")
    console = Console(width=UNLIMITED_WIDTH, height=1, color_system="standard" if coloured else None)
    with console.capture() as captured:
        console.print(what)
    for line in captured.get().removesuffix("\n").split("\n"):
        print((" " * indent + line).rstrip())
