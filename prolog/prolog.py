"""Before a job or a step: wait for the leftovers on its GPUs."""

import gc
import os
import sys

gc.disable()  # A clean hook is over before it could pay. A sweep turns it on again.
sys.path.insert(0, os.path.dirname(__file__))  # `gpuleash install` puts this beside its copy of the package.

import places  # noqa: F401  (it says where the dependencies and Slurm's commands are)

from gpuleash.hooks import entry

if entry.is_slurms_call(sys.argv[1:]):
    os._exit(entry.main("prolog"))

from gpuleash.cli import scripts

os._exit(scripts.main("prolog", sys.argv[1:]))
