"""Timing, profiling and predicting a job."""
