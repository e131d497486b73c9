"""Ranks on several machines, under torchrun or Slurm."""
