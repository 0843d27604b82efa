"""Leak a real CUDA context, and check that gpuleash finds and frees it.

It needs no Slurm, no root and no PyTorch, and signals only processes of its own making. The last line is
"passed" or "skipped" (exit 0), or "failed" or "not proven" (exit 1), with the reason.
"""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Callable

from gpuleash.cli.gpu_check import check
from gpuleash.cli.gpu_check.cuda import CudaError, NoGpu
from gpuleash.cli.outcome import BAD_INPUT, FAILED, OK, Refusal
from gpuleash.node.child import LONGEST_CALL_SECONDS
from gpuleash.text import printable

EXAMPLES = """\
  gpuleash gpu-check                          leak 1 GiB of the first GPU for a few seconds
  gpuleash gpu-check --device 1 --mib 60000   see how long a large context takes to free
"""
LEAST_MIB = 64  # Less would be lost in the drift of NVML's figure.


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", metavar="N", type=_whole(0, 1023), default=0, help="the GPU, as CUDA numbers them (default: 0)"
    )
    parser.add_argument(
        "--mib", metavar="N", type=_whole(LEAST_MIB, 1 << 24), default=1024, help="how much to leak (default: 1024)"
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=_whole(1, LONGEST_CALL_SECONDS),
        default=LONGEST_CALL_SECONDS,
        help="how long to wait for the driver at each step (default: %(default)s)",
    )


def main(args: argparse.Namespace) -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):  # Unwind as for Ctrl-C, which cleans up.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        check.run(args.device, args.mib, args.timeout)
    except check.NoSuchDevice as error:
        raise Refusal(str(error), BAD_INPUT) from None
    except NoGpu as reason:
        return _conclude("skipped", reason, OK)
    except check.NotProven as reason:
        return _conclude("not proven", reason, FAILED)
    except BrokenPipeError:
        raise
    except (check.Failed, CudaError, OSError) as reason:
        return _conclude("failed", reason, FAILED)
    return _conclude("passed", "the workers pinned the memory, gpuleash found them, and ending them freed it", OK)


def _conclude(word: str, reason: object, code: int) -> int:
    print(f"{word}: {printable(str(reason))}")
    return code


def _whole(least: int, most: int) -> Callable[[str], int]:
    def parse(typed: str) -> int:
        if not (typed.isascii() and typed.isdigit() and len(typed) < 10 and least <= int(typed) <= most):
            raise argparse.ArgumentTypeError(f"'{printable(typed)}' is not a whole number from {least} to {most}")
        return int(typed)

    return parse
