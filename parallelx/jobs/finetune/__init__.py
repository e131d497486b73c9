"""A fine-tuning run: the ranks' loop, the processes beside it that read data and replay steps, and its folder."""
