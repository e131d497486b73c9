"""Re-exports the job's types at their released import path, for tasks and backends outside this package."""

from parallelx.jobs.job import Job, NamedTensors, Runner, Workload

__all__ = ["Job", "NamedTensors", "Runner", "Workload"]
