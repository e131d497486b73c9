"""Values for the few architectures whose constraints no general rule can see, by model type."""

from typing import Any

QUIRKS: dict[str, dict[str, Any]] = {
    # Axial positions train at one sequence length only, and unseeded hashing differs from run to run.
    "reformer": {"axial_pos_embds": False, "axial_pos_embds_dim": [16, 48], "hash_seed": 0, "num_buckets": 4},
}
