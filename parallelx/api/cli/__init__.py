"""The commands that compose a job's config. `check` and `report` lie with their subjects."""
