"""The reference run, the comparison with it, and the search for the first module that differs."""
