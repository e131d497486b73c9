"""The tensor axis: layers that compute with a shard of their weights."""
