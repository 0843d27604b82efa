import os
import pty
import re
import select
import shlex
import sys

import pytest

from gpuleash import __version__, cli, settings
from lab.product import CHECKOUT, call
from lab.waiting import until


def manual(node, name):
    done = node.run(f"man --warnings {name}", MANPATH=f"{node.product.prefix}/share/man", MANWIDTH=200)
    assert (done.code, done.err) == (0, "")
    return done.out


@pytest.mark.parametrize("name", ["", *cli.command_names()])
def test_the_help_has_examples_that_parse_and_the_manual_has_all_of_it(node, name):
    shown = node.ok(f"gpuleash {name} --help")
    examples = re.findall(r"gpuleash (.*?)(?:  |$| [&|;>])", shown.partition("\nexamples:\n")[2], re.MULTILINE)
    assert examples
    for example in examples:
        cli.build_parser().parse_args(shlex.split(example))
    page = manual(node, f"gpuleash-{name}".rstrip("-"))
    flags = set(re.findall(r"--\w[\w-]*\w", shown)) - {"--help"}
    assert [word for word in [*flags, *examples] if word not in page] == []


def test_the_manual_has_every_setting(node):
    page = manual(node, "5 gpuleash.conf")
    entries = {key: " ".join(text.split()) for key, text in re.findall(r"^ {5,7}(\w+)=(.*(?:\n {10}.*)+)", page, re.M)}
    assert entries.keys() >= {*settings.KEYS, "NodeName", "PartitionName"}
    for key, choices in settings.CHOICES.items():
        assert set(entries[key].split()[0].split("|")) >= set(choices)
    for key in settings.KEYS.keys() - {"GraceSeconds", "KillWaitSeconds"}:  # Those follow slurm.conf.
        said = re.search(r"The default is (\S+)\.$", entries[key])[1]
        assert getattr(settings.parse(f"{key}={said}".encode()), settings.KEYS[key]) == getattr(
            settings.parse(b""), settings.KEYS[key]
        )


def test_the_command_reference_is_up_to_date(tmp_path):
    page, copy = (CHECKOUT / "docs/commands.md").read_text(), tmp_path / "commands.md"
    copy.write_text(re.sub(r"(?s)(<!-- `make reference`.*?\n).*(<!-- to here)", r"\1\2", page))
    assert copy.read_text() != page
    call(sys.executable, CHECKOUT / "packaging/reference.py", copy)
    assert copy.read_text() == page, "run `make reference`"


def test_version(node):
    assert node.ok("gpuleash --version") == f"gpuleash {__version__}"


@pytest.mark.parametrize("arguments", ["", "stats", "status --jsn", "report --top -1", "doctor extra"])
def test_bad_arguments_exit_2(node, arguments):
    done = node.run(f"gpuleash {arguments}")
    assert (done.code, done.out) == (2, "") and "usage: gpuleash" in done.err


@pytest.mark.parametrize("command", ["status", "status --json", "doctor", "report"])
def test_a_bad_settings_file_exits_2_and_names_the_line(node, command):
    node.configure("# ours\nGraceSecs=3\n")
    done = node.run(f"gpuleash {command}", "root")
    assert done.code == 2 and "gpuleash.conf, line 2" in done.out + done.err


def test_a_full_disk_or_a_closed_pipe_gives_no_traceback(node):
    done = node.run("gpuleash status >/dev/full", "root")
    assert done.code == 1 and done.err == "gpuleash: [Errno 28] No space left on device"
    assert node.run("gpuleash status | true", "root").err == ""


def test_install_without_its_libraries_says_which_it_lacks(node):
    site = next(node.product.venv.glob("lib/python*/site-packages"))
    shim = f"{node.product.prefix}/lib/gpuleash/spank_gpuleash.so"
    done = node.run(f"python -S -m gpuleash install --prefix /run/p --shim {shim}", "root", PYTHONPATH=site)
    assert done.code == 1 and "needs pyelftools" in done.err and not node.exists("/run/p")
    done = node.run("python -S -m gpuleash install --prefix /run/p", "root", PYTHONPATH=site)
    assert done.code == 0 and "argparse-manpage" in done.err and "shtab" in done.err
    assert node.exists("/run/p/libexec/gpuleash/epilog") and node.exists("/run/p/share/man/man5/gpuleash.conf.5")


SHELLS = {
    "bash --norc": "source {}/share/bash-completion/completions/gpuleash",
    "zsh -f": "fpath=({}/share/zsh/site-functions $fpath); autoload compinit; compinit -u -D",
}
TYPED = {
    "doc": "doctor",
    "status --j": "status --json",
    "install --prefix pla": "install --prefix place/",
    "report --user cle": "report --user cleo",
    "report --json plan": "report --json plan.jsonl",
    "run -- awai": "run -- await",
}


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_commands_flags_and_values(node, shell):
    node.ok("mkdir place; touch plan.jsonl")
    ours, theirs = pty.openpty()
    node.start(f"exec {shell} -i", terminal=theirs)

    def enter(line, count):
        """Type a line, and wait until `gpuleash` has run `count` times."""

        def ran():
            while select.select([ours], [], [], 0)[0]:
                os.read(ours, 4096)
            return node.read("lines").count("\n") == count

        os.write(ours, f"{line}\n".encode())
        until(ran, f"{shell} to run {line!r}")

    try:
        enter(SHELLS[shell].format(node.product.prefix) + '; gpuleash() { echo "$*" >>lines; }; gpuleash', 1)
        for count, typed in enumerate(TYPED, 2):
            enter(f"gpuleash {typed}\t", count)
    finally:
        os.close(ours)
        os.close(theirs)
    # zsh takes a directory's slash back at the end of the line.
    assert [line.rstrip("/") for line in node.read("lines").splitlines()[1:]] == [t.rstrip("/") for t in TYPED.values()]
