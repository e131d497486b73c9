"""Lets a checked command change files as it likes, and afterwards puts back those that were there before it."""
