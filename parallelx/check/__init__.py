"""`parallelx check`: the verdict on a training command that knows nothing of parallelx. See docs/check.md."""
