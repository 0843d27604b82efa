"""`make reference`: write each command's summary and usage into docs/commands.md, or into the page that is named."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from staging import CHECKOUT

from gpuleash.cli.install import manual

BEGIN, END = "<!-- `make reference` writes from here -->\n", "<!-- to here -->\n"


def section(parser: argparse.ArgumentParser) -> str:
    usage = " ".join(parser.format_usage().split()[1:]).replace(" [-h]", "")
    summary = (parser.description or "").partition("\n")[0]
    return f"\n{summary.removesuffix('.')}:\n\n    {usage}\n"


def main() -> None:
    os.environ["PYTHON_COLORS"] = "0"  # From 3.14, argparse colours the usage on a terminal.
    page = Path(sys.argv[1]) if sys.argv[1:] else CHECKOUT / "docs/commands.md"
    before, _, rest = page.read_text().partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        sys.exit(f"{page} needs these two lines, in this order:\n{BEGIN}{END}")
    generated = "".join(section(parser) for parser in manual.parsers()[1:])
    page.write_text(f"{before}{BEGIN}{generated}\n{END}{after}")


if __name__ == "__main__":
    main()
