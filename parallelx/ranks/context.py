"""A worker's place among the ranks."""

from dataclasses import dataclass

# The keys of `Rank.environment`. A process that is no rank must not inherit them.
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "LOCAL_SIZE")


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
        values = self.rank, self.world_size, self.local_rank, self.local_world_size, self.local_world_size
        return dict(zip(RANK_VARIABLES, map(str, values), strict=True))
