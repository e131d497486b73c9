"""Compares two runs, from the records that `check --keep-record` has left."""
