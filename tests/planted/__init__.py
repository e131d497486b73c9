"""Faults that the tests and benchmarks/faults.py plant. Each is a `patch`, or an edit of a training script."""
