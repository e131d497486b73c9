"""`parallelize`, and the model that it hands to a user's own script."""
