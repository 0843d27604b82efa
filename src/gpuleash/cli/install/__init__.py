"""Putting gpuleash under a prefix, finding it in Slurm's files, and taking it away."""


class InstallError(Exception):
    """The message says what is missing, and how to get it."""
