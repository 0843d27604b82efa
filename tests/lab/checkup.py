"""`gpuleash doctor` with only some of its checks, since all of them together cost more than a cluster's boot."""

import shlex

ONLY = """import sys
from gpuleash import cli
from gpuleash.cli.doctor import proof, checks
checks.CHECKS = {{name: checks.CHECKS[name] for name in (checks.SETTINGS, *{checks})}}
for name, value in {limits}.items():
    assert hasattr(proof, name), name
    setattr(proof, name, value)
sys.exit(cli.main(["doctor", *sys.argv[1:]]))"""


def doctor_with(*checks, **limits):
    """The command line. The check of the settings always runs. `limits` are the proof's, such as LEAK_SECONDS."""
    return shlex.join(["python", "-c", ONLY.format(checks=checks, limits=limits)])
