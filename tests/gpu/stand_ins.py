"""Patches that make a model do what it would on CUDA, or what CUDA would refuse."""

import torch
import torch.distributed as dist

from parallelx.checkpoint import shards


def atomic_token_types(model):
    """CUDA adds up an embedding's gradient with atomics, so each rank gets the same terms in another order."""
    embedding, order = model.base_model.embeddings.token_type_embeddings, torch.Generator().manual_seed(dist.get_rank())

    def look_up(ids):
        shuffled = torch.randperm(ids.numel(), generator=order).to(ids.device)
        rows = torch.nn.functional.embedding(ids.flatten()[shuffled], embedding.weight)
        return rows[shuffled.argsort()].view(*ids.shape, -1)

    embedding.forward = look_up


def tensor_on_the_cpu(model):
    model.transformer.h[1].mlp.register_forward_hook(lambda _, __, output: output + torch.zeros(output.shape))


def without_pinned_memory(model):
    """The simulated device has none."""
    if not torch.cuda.is_available():
        shards.is_gpu = lambda _: False


def with_dtensor_gathers():
    """DTensor gathers in C++, which cannot reach the simulated device's process group. This is for the world's."""

    def all_gather(shard, size, _group):
        shards = [torch.empty_like(shard) for _ in range(size)]
        dist.all_gather(shards, shard)
        return torch.cat(shards)

    if not torch.cuda.is_available():
        torch.library.impl("_c10d_functional::all_gather_into_tensor", "PrivateUse1", all_gather)
