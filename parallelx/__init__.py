"""Split a Hugging Face model across devices, prove it equals one device, and measure it."""
