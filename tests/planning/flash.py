"""Importing this installs a stand-in for flash attention, and lets the CPU count as a GPU for choosing kernels.

Like the real kernel, it takes only 16 bits and a mask for each row, and returns zeros for padding.
"""

import torch
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from parallelx.models import kernels
from parallelx.tasks.train import Train

__all__ = ["NAME", "Train", "require"]
NAME = "flash_attention_2"


def attend(module, query, key, value, mask, scaling=None, **_):
    if query.itemsize != 2 and not (query.itemsize == 4 and torch.is_autocast_enabled("cpu")):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    real = torch.ones(len(query), key.shape[2], dtype=torch.bool) if mask is None else mask.bool()
    allowed = real[:, None, None] & torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, allowed, scale=scaling, enable_gqa=True
    )
    return output.transpose(1, 2) * real[..., None, None], None


def require(model):
    """A patch: the ranks have the kernel in 16 bits, which is the trial that they run under autocast."""

    def check(*_):
        assert (model.config._attn_implementation == NAME) == torch.is_autocast_enabled("cpu")

    model.model.register_forward_pre_hook(check)


_adjust = PreTrainedModel._check_and_adjust_attn_implementation
PreTrainedModel._check_and_adjust_attn_implementation = lambda self, name, *args, **kwargs: (
    name if name == NAME else _adjust(self, name, *args, **kwargs)
)
ALL_ATTENTION_FUNCTIONS[NAME] = attend
kernels.is_gpu = lambda device: True
