"""For training code: workers that die with their rank, and commands that leave nothing behind.

None of it needs root or Slurm, and it imports neither torch nor the sweep.
"""

from gpuleash.leash.launching import Launched, launch
from gpuleash.leash.ties import tie_to_launcher, tie_workers, worker_init

__all__ = ["Launched", "launch", "tie_to_launcher", "tie_workers", "worker_init"]
