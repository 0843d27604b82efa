"""Under gVisor, whose /proc lacks the signal masks, the limits, wchan, syscall and the lists of children."""

import json
import shutil

import pytest

from lab.files import program_text

SCAN = program_text(__file__, "gvisor_scan.py")


@pytest.fixture
def sandbox(node):
    """Runs a command in a sandbox that sees the node's files, and keeps its own writes to itself."""
    if not shutil.which("runsc"):
        pytest.skip("runsc is not installed")
    runsc = "runsc --root /run/runsc --network=none --ignore-cgroups --panic-log /run/runsc-panic do"
    if (trial := node.run(f"{runsc} true", "root")).code:
        pytest.skip(f"runsc cannot run here: {trial.err[-300:]}")

    def run(command, **env):
        done = node.run(f"{runsc} {command}", "root", **env)
        if node.run("grep -q 'panic: running on goroutine ' /run/runsc-panic", "root").code == 0:
            pytest.skip("this build of runsc crashes on a plain read of a file, also under `sh` and `cat` alone")
        return done

    return run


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
