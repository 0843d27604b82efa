"""Run a command, and end whatever it leaves behind.

It needs no root and no Slurm. Signals and the terminal reach the command as they would
without it. When the command ends, or run is terminated or killed, everything that the command started gets
SIGTERM and then SIGKILL. run returns once all of it is gone. A signal from Slurm may be only a warning, so the
command then has until its step ends.

The exit status is the command's. It is 127 if the command is not found, 126 if it cannot be executed, and 1
if it succeeded but left a GPU holder that could not be ended.
"""

from __future__ import annotations

import argparse
import errno
import os
import signal

from gpuleash.cli.outcome import BAD_INPUT, FAILED, Refusal
from gpuleash.leash import foreground, forks, kernel
from gpuleash.leash.channel import check_seconds, choose_waits, say
from gpuleash.settings import Settings
from gpuleash.text import decode, printable

EXAMPLES = """\
  gpuleash run --close-gpu-in-forks -- torchrun --nproc-per-node 4 --max-restarts 3 train.py
  gpuleash run --reap-at parent -- jupyter lab
  gpuleash run --grace 120 -- ./train.sh
  for try in 1 2 3; do gpuleash run -- python train.py && break; done
"""

CANNOT_EXECUTE, NOT_FOUND = 126, 127
SLURMS_LAUNCHERS = ("srun", "sbatch", "salloc")


def configure(parser: argparse.ArgumentParser) -> None:
    options = "[-h] [--grace SECONDS] [--kill-wait SECONDS] [--reap-at parent] [--close-gpu-in-forks]"
    parser.usage = f"%(prog)s {options} -- COMMAND [ARGUMENT ...]"
    grace = f"GraceSeconds, or Slurm's KillWait and at least {Settings.grace_seconds:g}"
    kill_wait = f"KillWaitSeconds, or {Settings.kill_wait_seconds:g}"
    for option, meaning, default in (
        ("--grace", "the longest that anything may take to finish", grace),
        ("--kill-wait", "how long to wait for a GPU after SIGKILL", kill_wait),
    ):
        parser.add_argument(option, type=_seconds, metavar="SECONDS", help=f"{meaning} (default: the node's {default})")
    parser.add_argument(
        "--reap-at",
        choices=["parent"],
        help="while the command runs, also end whatever loses its parent and pins a GPU, with all below it",
    )
    parser.add_argument(
        "--close-gpu-in-forks",
        action="store_true",
        help="make the forks of each Python give up its GPU, so that a dead rank's memory returns at once",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="what to run, with its arguments")


def main(args: argparse.Namespace) -> int:
    command = [os.fsencode(word) for word in args.command[args.command[:1] == ["--"] :]]
    if not command:
        raise Refusal("run needs a command, as in `gpuleash run -- python train.py`", BAD_INPUT)
    program = printable(decode(command[0]))
    if (launcher := os.path.basename(program)) in SLURMS_LAUNCHERS:
        say(
            f"run cannot reach what {launcher} starts, which is slurmstepd's child. Use `srun gpuleash run -- COMMAND`."
        )
    environment = kernel.first_environment()
    if args.close_gpu_in_forks:
        environment = forks.for_every_python(environment)
    try:
        grace, kill_wait = choose_waits(args.grace, args.kill_wait)
        outcome = foreground.run(command, environment, grace, kill_wait, by_parent=args.reap_at == "parent")
    except KeyboardInterrupt:  # Before the command began.
        foreground.die_of(signal.SIGINT)
        raise
    except foreground.CannotExecute as error:
        code = NOT_FOUND if error.errno == errno.ENOENT else CANNOT_EXECUTE
        raise Refusal(f"cannot run '{program}': {error.strerror}", code) from None
    except OSError as error:
        raise Refusal(f"cannot start a keeper for '{program}': {error.strerror}") from None
    for line in outcome.lines:
        say(line)
    status = -signal.SIGINT if outcome.hurried else outcome.status
    if status is None or (status == 0 and not outcome.free):
        return FAILED
    if status < 0:
        foreground.die_of(-status)
        return 128 - status
    return status


def _seconds(text: str) -> float:
    try:
        return check_seconds("it", float(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, 0 or more") from None
