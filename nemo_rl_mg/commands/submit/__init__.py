"""Runs on Slurm: the job's script, and what each of its nodes does."""
