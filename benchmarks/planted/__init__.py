"""Faults for benchmarks/faults.py. Each is a `patch`, and works through hooks alone, so it fits any backend."""
