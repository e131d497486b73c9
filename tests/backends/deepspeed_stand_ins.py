"""Backends that watch how DeepSpeed's model is loaded, and that stand in for its CUDA kernels."""

import types
import weakref

import torch
from torch import nn

from parallelx.backends.deepspeed.backend import DeepSpeedBackend, DeepSpeedHybridBackend, import_deepspeed


class WatchedLoading(DeepSpeedBackend):
    """Notes the most parameters that were whole at once, whenever the model was given another."""

    def build(self, job, mesh):
        given, most = weakref.WeakValueDictionary(), [0]

        def note(_module, _name, parameter):
            if parameter is not None and not parameter.is_meta:
                given[id(parameter)] = parameter
                most.append(sum(each.numel() > 0 for each in given.values()))

        with nn.modules.module.register_module_parameter_registration_hook(note):
            engine = super().build(job, mesh)
        engine.notes.append(f"whole at once: {max(most)}")
        return engine


class InjectingHybrid(DeepSpeedHybridBackend):
    """All of DeepSpeed's Python runs, with its own fallbacks for the products and `attend` for its attention."""

    def build(self, job, mesh):
        import_deepspeed("cpu")
        from deepspeed.ops.transformer.inference.ds_attention import DeepSpeedSelfAttention
        from deepspeed.ops.transformer.inference.op_binding.base import BaseOp

        BaseOp.inference_module = types.SimpleNamespace(softmax_context_fp32=attend)
        # As `torch.empty` may leave them.
        width = job.model.config.hidden_size
        DeepSpeedSelfAttention._qkv_buffers = [torch.ones(3 * width, width), torch.ones(3 * width)]
        return super().build(job, mesh)


_CACHE = {}


def attend(
    qkv, mask, rotary, _half, _pairs, heads, _kv, scale, _causal, _local, _window, _none, layer, _n, _alibi, theta, *_
):
    """What ds_softmax_context computes for Llama. It keeps its own cache, and adds the mask's memory to the scores."""
    query, key, value = qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    rows, _, length, _ = query.shape
    keys, values = _CACHE[layer] if length == 1 else (key[:, :, :0], value[:, :, :0])
    positions = keys.shape[2] + torch.arange(length)
    angles = (positions[:, None] * theta ** (-torch.arange(0, rotary, 2) / rotary)).repeat(1, 2)

    def rotated(x):
        return x * angles.cos() + torch.cat([-x[..., rotary // 2 :], x[..., : rotary // 2]], -1) * angles.sin()

    keys, values = _CACHE[layer] = torch.cat([keys, rotated(key)], 2), torch.cat([values, value], 2)
    scores = rotated(query) @ keys.mT * scale**2
    if mask.ndim > 1:
        scores += mask.contiguous().view(qkv.dtype).view(rows, 1, -1, keys.shape[2])
    scores.masked_fill_(torch.arange(keys.shape[2]) > positions[:, None], -torch.inf)
    return (scores.softmax(-1) @ values).transpose(1, 2).flatten(2), keys, values
