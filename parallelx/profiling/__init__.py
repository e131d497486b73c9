"""`profile=true`: one step under `torch.profiler`, as a timeline of all ranks and a breakdown of each."""
