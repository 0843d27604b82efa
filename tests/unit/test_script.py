"""Which script an interpreter runs."""

import shlex
import subprocess
import sys

import pytest

from gpuleash.node import proc, script
from gpuleash.node.examine import Examiner

COMMANDS = {
    "python3.11 train.py --lr 3": "train.py",
    "python3.13t -IS -u -X dev -W ignore -Wonce -Xutf8 train.py": "train.py",
    "platform-python3.6 --check-hash-based-pycs never -- -odd.py": "-odd.py",
    "pypy3.9-c -uW error train.py -c config": "train.py",
    "python3 -m torch.distributed.run train.py": "module torch.distributed.run",
    "python3 -umvllm": "module vllm",
    "python3 -Bc 'import this' train.py": "",
    "python3 - train.py": "",
    "python3 -u": "",
    "python3 -X": "",
    "bash -euo pipefail +x --norc --rcfile rc job.sh": "job.sh",
    "bash -lc job.sh": "",
    "dash -s job.sh": "",
    "zsh-5.9 job.sh": "job.sh",
    "perl5.36.0 -w -Mfeature -I lib -i.some watch.pl": "watch.pl",
    "perl -lne print file": "",
    "ruby3.1 -r set -W0 watch.rb": "watch.rb",
    "node --require hook.js --max-old-space-size=4096 server.js": "server.js",
    "node --eval 1 server.js": "",
    "R --no-echo --no-restore --file=fit.R --args 3": "fit.R",
    "R --no-echo --args fit.R": "",
    "julia -Cnative -J/lib/sys.so -g1 -t 4 fit.jl": "fit.jl",
}


@pytest.mark.parametrize("command", COMMANDS)
def test_the_script_is_found_among_the_interpreters_options(command):
    program, *arguments = shlex.split(command)
    name, is_module = script.named_in(arguments, script.syntax_of(f"/usr/bin/{program}"))
    assert (f"module {name}" if is_module else name) == COMMANDS[command]


@pytest.mark.parametrize("program", ["node_exporter", "sha256sum", "shuf", "pythonic", "cat"])
def test_other_programs_are_no_interpreters(program):
    assert script.syntax_of(f"/usr/bin/{program}") is None


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([b"-u", b"./sub/../caf\xe9 1.py"], "{}/caf\\xe9 1.py"),
        (["-m", "waits"], "waits"),
        (["-c", "import waits"], None),
    ],
)
def test_a_running_script_is_named_by_its_absolute_path_as_safe_text(tmp_path, arguments, expected):
    (tmp_path / "sub").mkdir()
    for name in ("caf\udce9 1.py", "waits.py"):
        (tmp_path / name).write_text("print(flush=True); open(0).read()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *arguments], cwd=tmp_path, **pipes) as child:
        child.stdout.readline()
        found = Examiner().examine([proc.process(child.pid, proc.mark_of(child.pid))])[child.pid]
    assert found.script == (expected and expected.format(tmp_path))
