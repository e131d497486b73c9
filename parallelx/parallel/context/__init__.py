"""Runs a model on parts of its sequence, for the context axis and for sequence parallelism.

The planner's proof and the ranks run this same code.
"""
