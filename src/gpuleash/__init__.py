"""gpuleash: no finished Slurm step or job keeps a GPU.

Every hook imports this file, so it imports nothing itself.
"""

__version__ = "0.2.0"
