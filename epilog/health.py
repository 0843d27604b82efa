"""Every few minutes: finish what other sweeps could not, and drain or resume the node."""

import os
import sys

sys.path.insert(0, os.path.dirname(__file__))  # `gpuleash install` puts this beside its copy of the package.

import places  # noqa: F401  (it says where the dependencies and Slurm's commands are)

from gpuleash.cli import scripts

os._exit(scripts.main("health", sys.argv[1:]))
