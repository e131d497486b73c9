"""The profile names what was planted. Each delay is many times the rest of the step."""

import gzip
import json
import time

import pytest
import torch.distributed as dist

from parallelx.parallel.comm import group
from parallelx.result import RankProfile


def slow_rank(model):
    if dist.get_rank() == 1:
        slow_stage(model)


def slow_stage(model):
    model.transformer.h[-1].mlp.register_forward_hook(lambda *_: time.sleep(1))


def slow_collective(_model):
    add = group._sum
    group._sum = lambda *args, **kwargs: time.sleep(0.1) or add(*args, **kwargs)


@pytest.mark.parametrize(
    ("layout", "patch", "named"),
    [
        ("tp2", "slow_rank", "rank 1, which is slower"),
        pytest.param("pp2", "slow_stage", "stage 1, which has more work", marks=pytest.mark.slow),
        pytest.param("tp2", "slow_collective", "all_reduce among the tensor ranks", marks=pytest.mark.slow),
    ],
)
def test_the_profile_names_the_planted_loss(tiny, layout, patch, named):
    overrides = f"parallel={layout} task=train task.steps=1 task.batch_size=2 verify=false device=cpu profile=true"
    result = tiny(f"gpt2 {overrides} patch={__name__}.{patch}")
    assert named in result.profile.largest_loss
    for rank in result.profile.ranks:
        assert sum(getattr(rank, part) for part in RankProfile.PARTS) == pytest.approx(result.profile.seconds)
        assert min(rank.products, rank.operators, rank.optimizer, rank.python) > 0
    assert bool(result.profile.spans) == (layout == "pp2")
    events = json.loads(gzip.decompress((result.folder / "timeline.json.gz").read_bytes()))["traceEvents"]
    assert {event["pid"] for event in events if event["name"] == "aten::addmm" or event["name"] == "aten::mm"} == {0, 1}
