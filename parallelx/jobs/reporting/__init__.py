"""Shows results: terminal, W&B, CSV and HTML."""
