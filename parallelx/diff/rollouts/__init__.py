"""Compares the log-probabilities that an engine has logged with a model's."""
