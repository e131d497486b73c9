"""One job from top to bottom, and each process's part in it."""
