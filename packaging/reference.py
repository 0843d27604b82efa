"""`make reference`: write each command's usage and flags into docs/commands.md, or into the page that is named."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from staging import CHECKOUT

from gpuleash.cli.install import manual

BEGIN, END = "<!-- `make reference` writes from here -->\n", "<!-- to here -->\n"


def section(parser: argparse.ArgumentParser) -> Iterator[str]:
    usage = " ".join(parser.format_usage().split()[1:]).replace(" [-h]", "")
    summary = (parser.description or "").partition("\n")[0]
    yield f"\n### {parser.prog}\n\n{summary}\n\n    {usage}\n"
    actions = [action for action in parser._actions if action.dest != "help" and action.help != argparse.SUPPRESS]
    if actions:
        yield "\n| Argument | Meaning |\n|---|---|\n"
    for action in actions:
        value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
        name = f"{', '.join(action.option_strings)} {value}".strip()
        cells = f"`{name}`", (action.help or "") % vars(action)
        yield "| {} | {} |\n".format(*(cell.replace("|", r"\|") for cell in cells))


def main() -> None:
    os.environ["PYTHON_COLORS"] = "0"  # From 3.14, argparse colours the usage on a terminal.
    page = Path(sys.argv[1]) if sys.argv[1:] else CHECKOUT / "docs/commands.md"
    before, _, rest = page.read_text().partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        sys.exit(f"{page} needs these two lines, in this order:\n{BEGIN}{END}")
    generated = "".join(text for parser in manual.parsers()[1:] for text in section(parser))
    page.write_text(f"{before}{BEGIN}{generated}\n{END}{after}")


if __name__ == "__main__":
    main()
