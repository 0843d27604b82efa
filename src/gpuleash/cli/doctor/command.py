"""Check the installation, and say how to fix what is wrong.

It finds the installation from Slurm's files, and follows their Include lines. Where a script of the site's is the
Prolog or the Epilog, it goes by when gpuleash's last ran. Until then it says "not sure", and --prove settles it.
It takes slurm.conf from SLURM_CONF, from the running slurmd, or from the usual places, a configless node's too.
Run it on a compute node, after each upgrade of Slurm. Without --prove it changes nothing.

--prove submits a small job to this node, which leaks one GPU holder from a step and one from its script. The plugin
has to end the first and the Epilog the second. Under Mode=audit or warn they have to log them. With proctrack/cgroup
Slurm ends both, so it shows only that the plugin, the Prolog and the Epilog run. It leaves no job, process or file
behind. SBATCH_PARTITION, SBATCH_ACCOUNT, SBATCH_QOS, SBATCH_RESERVATION and SBATCH_GRES apply.
"""

from __future__ import annotations

import argparse
import json
import signal
import sys

from gpuleash.cli import doctor as checkup
from gpuleash.cli.doctor import checks, proof
from gpuleash.cli.doctor.node_setup import NodeSetup
from gpuleash.cli.outcome import BAD_INPUT, FAILED, OK
from gpuleash.report import tables
from gpuleash.report.tables import Styled

EXAMPLES = """\
  sudo gpuleash doctor
  sudo gpuleash doctor --prove
  sudo gpuleash doctor --prefix /opt/gpuleash --json
"""
EXIT_CODES = """\
  0  no errors, though there may be warnings
  1  at least one error, or --prove did not see the leak go
  2  bad arguments or a bad settings file
"""
JSON_VERSION = 1
STYLES = {checkup.OK: "green", checkup.WARNING: "yellow", checkup.ERROR: "bold red"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prefix", metavar="DIR", help="check this installation, even if Slurm's files lead to none")
    parser.add_argument("--prove", action="store_true", help="also submit a job that leaks, and watch the leak go")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    proved = {"proof": _prove(args.prefix)} if args.prove else {}  # First, so that the checks see what its job showed.
    by_check = checks.run(args.prefix) | proved
    found = [(check, finding) for check, findings in by_check.items() for finding in findings]
    errors, warnings = (sum(one.level == level for _, one in found) for level in (checkup.ERROR, checkup.WARNING))
    if args.json:
        findings = [{"check": check, **finding._asdict()} for check, finding in found]
        counts = {"errors": errors, "warnings": warnings}
        print(json.dumps({"version": JSON_VERSION, **counts, "findings": findings}, indent=2))
    else:
        width = max(map(len, by_check))
        for check, (level, message, fix) in found:
            label = "plugin" if check == checks.PLUGIN else check
            tables.say(Styled(f"{level:7}", STYLES[level]), f"  {label:{width}}  {message}")
            if fix:
                tables.say(" " * (width + 11), Styled("fix:", "bold"), f" {fix}")
        totals = {"error": errors, "warning": warnings}
        counted = [f"{n} {word}" if n == 1 else f"{n} {word}s" for word, n in totals.items() if n]
        print(f"\n{', '.join(counted) or 'All is well'}.")
    if any(finding.level == checkup.ERROR for finding in by_check[checks.SETTINGS]):
        return BAD_INPUT
    return FAILED if errors else OK


def _prove(prefix: str | None) -> list[checkup.Finding]:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # An exception lets the proof take its job away.
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
    if sys.stderr and sys.stderr.isatty():
        print("Submitting a job that leaks, and waiting for the leak to go...", file=sys.stderr)
    return list(proof.prove(NodeSetup(prefix)))
