"""For training code: forks that hold no GPU, workers that die with their rank, and commands that leave nothing behind.

None of it needs root or Slurm, and it imports neither torch nor the sweep.
"""

from gpuleash.leash.forks.sitecustomize import close_gpu_in_forks
from gpuleash.leash.launching import Launched, launch
from gpuleash.leash.reaping import reap
from gpuleash.leash.ties import tie_to_launcher, tie_workers, worker_init

__all__ = ["Launched", "close_gpu_in_forks", "launch", "reap", "tie_to_launcher", "tie_workers", "worker_init"]
