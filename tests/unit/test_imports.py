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
