"""What a job does with a model. A task knows no backend."""
