"""The tensor axis: finds pairs of layers, and proves their splits."""
