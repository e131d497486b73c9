"""Builds models from their configs or as tiny twins, and reads their weights."""
