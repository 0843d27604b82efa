import ast
import os
import subprocess
import sys

from lab.product import CHECKOUT

CHEAP = {"__future__", "errno", "select", "time"}


def test_the_hook_imports_next_to_nothing_of_the_standard_library():
    """Imports cost a clean hook more than its scan does."""
    code = "import os, sys; before = set(sys.modules); import gpuleash.hooks.entry, gpuleash.node.examine"
    code += "; print(*set(sys.modules) - before)"
    env = os.environ | {"PYTHONPATH": str(CHECKOUT / "src")}
    added = subprocess.check_output([sys.executable, "-BS", "-c", code], env=env, text=True).split()
    assert "gpuleash.scan.quick" in added
    assert {name for name in added if not name.startswith("gpuleash")} <= CHEAP


SENDERS = {"kill", "killpg", "pidfd_send_signal", "pthread_kill", "send_signal", "terminate"}
# Each place outside kill/signal.py that sends a signal to another process, and the helper of its own that gets it.
TO_OWN_HELPERS = {
    ("leash/relay.py", "os.kill(self.pid, signal.SIGKILL)"): "the witness of `gpuleash run`",
    ("node/child.py", "os.kill(self.pid, signal.SIGKILL)"): "a child that asks NVML or the controller",
    ("node/deadline.py", "os.kill(child, SIGKILL)"): "a sweep that has passed its deadline",
    ("node/programs.py", "process.kill()"): "squeue or scontrol, once it is too slow",
}


def signals_sent():
    """Pairs of a file and a call in it that signals another process."""
    package = CHECKOUT / "src/gpuleash"
    for path in (*package.rglob("*.py"), *CHECKOUT.glob("*log/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            sends = isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in SENDERS
            if sends and not ast.unparse(node).startswith("os.kill(os.getpid(),"):
                yield os.path.relpath(path, package), ast.unparse(node)


def test_only_one_file_signals_what_is_not_gpuleashs_own_helper():
    calls = set(signals_sent())
    assert ("kill/signal.py", "signal.pidfd_send_signal(pidfd, number)") in calls
    assert {(path, call) for path, call in calls if path != "kill/signal.py"} == TO_OWN_HELPERS.keys()


def imported_by(module):
    for node in ast.walk(ast.parse((CHECKOUT / f"src/gpuleash/{module}.py").read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            yield from (f"{node.module}.{each.name}" if hasattr(node, "module") else each.name for each in node.names)


def test_the_modules_that_decide_import_nothing_that_could_read_or_change_the_node():
    deciding = {path.stem for path in CHECKOUT.glob("src/gpuleash/kill/*.py")} - {"signal", "loop", "drain"}
    allowed = ("__future__", "collections", "itertools", "gpuleash.model", "gpuleash.scan.gpus")
    allowed += tuple(f"gpuleash.kill.{name}" for name in deciding)
    names = {name for module in ("scan/gpus", *(f"kill/{name}" for name in deciding)) for name in imported_by(module)}
    assert "gpuleash.kill.owner" in names
    assert not {name for name in names if not name.startswith(allowed)}
