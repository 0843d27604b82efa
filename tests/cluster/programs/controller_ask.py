import json
import sys

from gpuleash.node.slurm import Controller

controller = Controller(None)
controller._has_pyslurm = sys.argv[1] == "pyslurm"
answer = eval(sys.argv[2])
assert not controller.pyslurm_failure, controller.pyslurm_failure
print(json.dumps(answer))
