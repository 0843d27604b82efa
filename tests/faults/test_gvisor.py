"""Under gVisor, whose /proc lacks the signal masks, the limits, wchan, syscall and the lists of children."""

import json
import shutil

import pytest

SCAN = """
import json, os, subprocess
from gpuleash.node import proc
from gpuleash.node.examine import Examiner
open("/tmp/train.py", "w").write("gpu = open('/dev/full'); print(flush=True); open(0).read()")
child = subprocess.Popen(["python", "/tmp/train.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
child.stdout.readline()
found = Examiner(("/dev/full",)).examine(filter(None, map(proc.process, proc.pids())))[child.pid]
print(json.dumps([found.ppid == os.getpid(), sorted(found.devices), found.script, found.unseen]))
"""


@pytest.fixture
def sandbox(node):
    """Runs a command in a sandbox that sees the node's files, and keeps its own writes to itself."""
    if not shutil.which("runsc"):
        pytest.skip("runsc is not installed")
    runsc = "runsc --root /run/runsc --network=none --ignore-cgroups do"
    if (trial := node.run(f"{runsc} true", "root")).code:
        pytest.skip(f"runsc cannot run here: {trial.err[-300:]}")
    return lambda command, **env: node.run(f"{runsc} {command}", "root", **env)


def test_a_scan_finds_who_holds_a_device(sandbox):
    done = sandbox('python -c "$SCAN"', SCAN=SCAN)
    assert done.code == 0, done.err
    assert json.loads(done.out) == [True, ["full"], "/tmp/train.py", ""]


@pytest.mark.parametrize("caller", ["exec", "command"], ids=["as PID 1", "under a shell"])
def test_run_runs_the_command_and_ends_what_it_leaves_or_says_that_it_cannot(sandbox, caller):
    """Debian 12's gVisor has no subreapers."""
    script = f"{caller} gpuleash run --grace 0 -- sh -c 'sleep 900 & echo ran; exit 3'; exit $?"
    done = sandbox('sh -c "$SCRIPT" 2>&1 | cat; exit $PIPESTATUS', SCRIPT=script)
    assert done.code == 3 and "ran" in done.out.splitlines(), done.out
    assert "ended 1 process" in done.out or "this kernel has no subreapers" in done.out
