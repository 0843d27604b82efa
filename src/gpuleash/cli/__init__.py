"""The `gpuleash` command line, with a module per command.

The first line of a command's docstring is the summary and the rest the description. It has `EXAMPLES`, a string,
`configure(parser)` and `main(args)`, which returns the exit code. It may have `EXIT_CODES`, a string too.
The manual pages and the completion are made from these, so importing the module must need no other package.
"""

from __future__ import annotations

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from gpuleash import __version__
from gpuleash.cli.outcome import BAD_INPUT, FAILED, Refusal
from gpuleash.settings import SettingsError

COMMANDS = {
    "doctor": "doctor.command",
    "gpu-check": "gpu_check.command",
    "health": "health",
    "install": "install.command",
    "reap": "reap.command",
    "report": "report.command",
    "run": "run",
    "status": "status.command",
    "uninstall": "uninstall",
}
DESCRIPTION = """\
Free the GPUs that finished Slurm steps and jobs leave pinned.

Slurm runs gpuleash's hooks by itself, once `gpuleash install` has been run and
its lines are in Slurm's files. `gpuleash COMMAND --help` explains a command.
"""
EPILOG = """\
examples:
  gpuleash install             build the plugin, and print the lines for Slurm's files
  gpuleash doctor              check the installation
  gpuleash status              who holds each GPU, and for which job
  gpuleash report --since 7d   who leaked what this week
  gpuleash run -- ./train.sh   end whatever the command leaves behind

exit codes:
    0  done
    1  something is wrong or is left: the output says what
    2  bad arguments or a bad settings file
  130  interrupted
"""


def command_names() -> list[str]:
    return list(COMMANDS)


def build_parser(names: Sequence[str] = ()) -> argparse.ArgumentParser:
    """With `names`, only those commands are imported."""
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="gpuleash",
        description=DESCRIPTION,
        epilog=EPILOG,
        formatter_class=layout,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"gpuleash {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in names or command_names():
        module = importlib.import_module(f"{__name__}.{COMMANDS[name]}")
        text = module.__doc__ or ""
        exit_codes = f"\nexit codes:\n{module.EXIT_CODES}" if hasattr(module, "EXIT_CODES") else ""
        subparser = subparsers.add_parser(
            name,
            help=text.partition("\n")[0],
            description=text,
            epilog=f"examples:\n{module.EXAMPLES}{exit_codes}",
            formatter_class=layout,
            allow_abbrev=False,
        )
        module.configure(subparser)
        subparser.set_defaults(main=module.main)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    args = build_parser([name for name in argv[:1] if name in command_names()]).parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' names for things need not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code: int = args.main(args)
        if sys.stdout:
            sys.stdout.flush()
    except (Refusal, SettingsError) as error:
        print(f"gpuleash: {error}", file=sys.stderr)
        return error.code if isinstance(error, Refusal) else BAD_INPUT
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            print(f"gpuleash: {error}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more as it exits.
        return FAILED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return code
