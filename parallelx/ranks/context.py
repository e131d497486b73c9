"""A worker's place among the ranks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rank:
    """A worker's rank, in the job and on its machine, and how it joins the process group."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    init_method: str
    """For `torch.distributed.init_process_group`. Fresh for every job."""

    def environment(self) -> dict[str, str]:
        """The ranks and sizes as the environment variables that DeepSpeed and transformers read."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_world_size),
            "LOCAL_SIZE": str(self.local_world_size),
        }
