"""Private machines and real Slurm clusters, for the tests, the demo and the benchmarks. All of it needs root."""
