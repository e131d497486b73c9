"""The ways in: the command line, `run`, and `parallelize` with its guards."""
