"""`make bench`. It exits 1 if a figure misses its limit, or the soak finds anything."""

import argparse
import contextlib
import os
import platform
import sys

from benchmarks import commands, compare, forks, report, soak, speed
from lab.cluster import slurm_release
from lab.product import Product

PARTS = ("speed", "commands", "forks", "report", "compare", "soak")


def main() -> int:
    parser = argparse.ArgumentParser("make bench ARGS=", description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS, help="run only this part")
    parser.add_argument("--only", default="", metavar="WORD", help="only the rows with this word in their name")
    parser.add_argument("--jobs", type=int, default=1000, help="of the soak (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=1, help="of the soak (default: %(default)s)")
    args = parser.parse_args()
    slurm = "{}.{:02}".format(*slurm_release())
    print(f"{os.cpu_count()} cores ({platform.machine()}), Slurm {slurm}, Python {platform.python_version()}")
    passed = True
    with contextlib.closing(Product()) as product:
        if args.part in (None, "speed"):
            passed &= speed.report(product, args.only)
        if args.part in (None, "commands"):
            passed &= commands.report(product)
        if args.part in (None, "forks"):
            passed &= forks.report(product)
        if args.part in (None, "report"):
            passed &= report.report(product)
        if args.part in (None, "compare"):
            compare.report(product, args.only)
        if args.part in (None, "soak"):
            passed &= soak.report(product, args.jobs, args.seed)
    return 0 if passed else 1


sys.exit(main())
