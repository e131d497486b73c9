"""Saves and loads weights and training state, under any layout."""
