"""The tensor axis: layers that compute with a share of their weights."""
