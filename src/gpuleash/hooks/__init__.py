"""What Slurm and the shim start: when to look, and how long the caller waits. Never what may die."""
