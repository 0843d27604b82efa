"""Check the installation, and say how to fix what is wrong.

It finds the installation from Slurm's files, and follows their Include lines and the site's own scripts.
It takes slurm.conf from SLURM_CONF, from the running slurmd, or from the usual places, a configless node's too.
Run it on a compute node, after each upgrade of Slurm. It changes nothing.
"""

from __future__ import annotations

import argparse
import json

from gpuleash.cli import doctor as checkup
from gpuleash.cli.doctor import rounds
from gpuleash.cli.outcome import BAD_INPUT, FAILED, OK
from gpuleash.output import tables
from gpuleash.output.tables import Styled

EXAMPLES = """\
  sudo gpuleash doctor
  sudo gpuleash doctor --prefix /opt/gpuleash --json
"""
EXIT_CODES = """\
  0  no errors, though there may be warnings
  1  at least one error
  2  bad arguments or a bad settings file
"""
JSON_VERSION = 1
STYLES = {checkup.OK: "green", checkup.WARNING: "yellow", checkup.ERROR: "bold red"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prefix", metavar="DIR", help="check this installation, even if Slurm's files lead to none")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    by_check = rounds.run(args.prefix)
    found = [(check, finding) for check, findings in by_check.items() for finding in findings]
    errors, warnings = (sum(one.level == level for _, one in found) for level in (checkup.ERROR, checkup.WARNING))
    if args.json:
        findings = [{"check": check, **finding._asdict()} for check, finding in found]
        counts = {"errors": errors, "warnings": warnings}
        print(json.dumps({"version": JSON_VERSION, **counts, "findings": findings}, indent=2))
    else:
        width = max(map(len, by_check))
        for check, (level, message, fix) in found:
            tables.say(Styled(f"{level:7}", STYLES[level]), f"  {check:{width}}  {message}")
            if fix:
                tables.say(" " * (width + 11), Styled("fix:", "bold"), f" {fix}")
        counted = [f"{n} {word}{'s' * (n != 1)}" for n, word in ((errors, "error"), (warnings, "warning")) if n]
        print(f"\n{', '.join(counted) or 'All is well'}.")
    if any(finding.level == checkup.ERROR for finding in by_check[rounds.SETTINGS]):
        return BAD_INPUT
    return FAILED if errors else OK
