"""tied.py GRACE SCRIPT [ARGUMENT ...]: run a script as if it began with tie_to_launcher(GRACE) and tie_workers()."""

import runpy
import sys

from gpuleash import leash

leash.tie_to_launcher(float(sys.argv[1]))
leash.tie_workers()
sys.argv[:2] = []
runpy.run_path(sys.argv[0], run_name="__main__")
