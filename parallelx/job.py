"""The released import path of the types that a task or backend from outside is written against."""

from parallelx.jobs.job import Job, NamedTensors, Runner, Workload

__all__ = ["Job", "NamedTensors", "Runner", "Workload"]
