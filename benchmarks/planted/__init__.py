"""Faults for benchmarks/faults.py. Each is a `patch`. All but those of axes.py use hooks alone, and fit any backend."""
