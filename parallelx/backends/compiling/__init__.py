"""torch.compile on any engine's model, with a record of what really ran compiled."""
