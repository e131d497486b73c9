"""What a user's script needs and a job does not: each use of a split model is right, or is refused by name."""
