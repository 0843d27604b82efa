import ast
import os
import subprocess
import sys

from lab.product import CHECKOUT

CHEAP = {"__future__", "errno", "select", "time"}


def test_the_hook_imports_next_to_nothing_of_the_standard_library():
    """Imports cost a clean hook more than its scan does."""
    code = "import os, sys; before = set(sys.modules); import gpuleash.hook, gpuleash.node.examine"
    code += "; print(*set(sys.modules) - before)"
    env = os.environ | {"PYTHONPATH": str(CHECKOUT / "src")}
    added = subprocess.check_output([sys.executable, "-BS", "-c", code], env=env, text=True).split()
    assert "gpuleash.observe.observer" in added
    assert {name for name in added if not name.startswith("gpuleash")} <= CHEAP


# A module may import from its own line and from those below it.
LAYERS = [
    {"__main__", "cli", "hook", "rank_watch", "leash"},
    {"sweep", "attendant"},
    {"observe", "rule", "end", "output"},
    {"node", "settings"},
    {"model", "moments", "text", "hostlist", "__init__", "__version__"},
]
PURE = {"rule", "model", "moments", "settings", "__future__", "collections"}
PACKAGE = CHECKOUT / "src/gpuleash"


def imports():
    """Pairs of a module's part of the package and what it imports: a part too, or a top-level name."""
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        tree = ast.parse(path.read_text())
        for_types = {id(n) for node in tree.body if isinstance(node, ast.If) for n in ast.walk(node)}
        for node in (node for node in ast.walk(tree) if id(node) not in for_types):
            names = [alias.name for alias in getattr(node, "names", ()) if isinstance(alias, ast.alias)]
            for name in [f"{node.module}.{name}" for name in names] if isinstance(node, ast.ImportFrom) else names:
                yield part, name.removeprefix("gpuleash.").partition(".")[0], name.startswith("gpuleash.")


def test_imports_point_down_the_layers():
    depth = {part: number for number, layer in enumerate(LAYERS) for part in layer}
    pairs = {(part, other) for part, other, ours in imports() if ours}
    assert ("sweep", "rule") in pairs
    assert not {(part, other) for part, other in pairs if depth[other] < depth[part]}


def test_the_rule_imports_nothing_that_could_read_or_change_the_node():
    assert {"model"} <= {other for part, other, _ in imports() if part == "rule"} <= PURE


def test_one_function_signals_what_is_not_gpuleashs_own_child():
    senders = {path.name for path in PACKAGE.rglob("*.py") if "pidfd_send_signal" in path.read_text()}
    assert senders == {"signals.py"}
    assert "os.kill(" not in "".join(
        path.read_text() for part in LAYERS[2] for path in (PACKAGE / part).glob("*.py") if path.name != "signals.py"
    )
