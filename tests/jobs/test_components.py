import pytest
import torch

from parallelx.config.compose import compose
from parallelx.jobs.components import configure_torch


@pytest.mark.parametrize(
    ("overrides", "is_allowed"),
    [
        ("task=finetune task.steps=1", False),
        ("task=train data=text data.path=README.md", False),
        ("task=generate", False),
        ("task=generate task.cache=static", True),
        ("task=train", True),
    ],
)
def test_cudnns_attention_is_only_for_jobs_whose_shapes_repeat(overrides, is_allowed):
    config, _ = compose(overrides.split())
    with torch.random.fork_rng(), torch.backends.cudnn.flags():
        try:
            configure_torch(config, torch.get_num_threads())
            assert torch.backends.cuda.cudnn_sdp_enabled() == is_allowed
        finally:
            torch.backends.cuda.enable_cudnn_sdp(True)
