"""What a training step is made of, for every backend: the loss, the step, the optimizer and the loss scale."""
