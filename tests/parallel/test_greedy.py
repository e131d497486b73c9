"""A greedy token from shares of the logits."""

import pytest
import torch

from parallelx.parallel.tensor.layers import LogitShards
from tests.helpers import passed


class Peers:
    """A group of two whose second rank runs first, and leaves what it sends for the other."""

    def __init__(self, rank, sent):
        self.rank, self.sent = rank, sent

    def all_gather(self, tensor):
        self.sent.insert(0, tensor)
        return torch.stack(self.sent * (2 // len(self.sent)))


@pytest.mark.parametrize("row", [[0, 1, 2, 3, 4], [1, 4, 0, 4, 4], [9, 0, 0, torch.nan, 1], [-torch.inf] * 5])
def test_the_token_is_one_devices(row):
    logits, sent = torch.tensor([[row]], dtype=torch.bfloat16), []
    for rank, share in reversed(list(enumerate(logits.split([3, 2], -1)))):
        lazy = LogitShards.of(share, Peers(rank, sent), [3, 2])
        token = torch.argmax(lazy[:, -1].to(copy=True, dtype=torch.float32, device=logits.device), dim=-1)
    assert token == logits[:, -1].argmax(-1)
    assert [each.shape for each in sent] == [(1, 2)] * 2


def never_gather(_model):
    LogitShards.compute = None


def test_the_timed_run_gathers_no_logits_and_gives_the_checked_tokens(tiny):
    timed = "measure.repeats=1 measure.baseline=false"
    passed(tiny(f"gpt2 parallel=tp2 task.max_new_tokens=4 {timed} patch={__name__}.never_gather"))
