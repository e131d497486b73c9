"""The parts of the verdict that know a job: its plain model, and the checks of its saves and its sharding."""
