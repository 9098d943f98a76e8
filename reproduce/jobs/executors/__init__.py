"""Executors, which run jobs in this process, in a worker pool or on Slurm."""
