"""Have submitit run a server that crashes, as docs/users.md says to."""

import sys

import submitit
from server import serve

executor = submitit.AutoExecutor(folder="logs", slurm_python=f"gpuleash run -- {sys.executable}")
executor.update_parameters(gpus_per_node=1, timeout_min=10)
print(executor.submit(serve, True).job_id)
