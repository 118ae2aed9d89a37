"""Cells on several machines, through Slurm or torchrun."""
