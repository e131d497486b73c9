"""Sends nested values between ranks, as a small pickled description and the tensors that are needed."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from parallelx.parallel.comm.group import Group
from parallelx.utils.trees import leaves, map_leaves

_ALIGNMENT = 64


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's placeholder in a description. `sent` tensors travel beside it; the others are read by nothing."""

    shape: torch.Size
    dtype: torch.dtype
    sent: bool = False


class Local:
    """The placeholder for an object that is not sent, because each stage has its own: the cache."""


def describe(tree: Any) -> tuple[Any, list[torch.Tensor]]:
    """Split a nested value into a description, with placeholders, and the list of its tensors."""
    sent = []

    def spec(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            sent.append(leaf)
            return TensorSpec(leaf.shape, leaf.dtype, sent=True)
        return leaf if leaf is None or isinstance(leaf, TensorSpec | bool | int | float | str | torch.Size) else Local()

    return map_leaves(spec, tree), sent


def restore(description: Any, read: Callable[[TensorSpec], torch.Tensor]) -> Any:
    """The inverse of `describe`. `read` supplies the tensor for each placeholder of one that was sent."""
    return map_leaves(lambda leaf: read(leaf) if isinstance(leaf, TensorSpec) and leaf.sent else leaf, description)


def sent_specs(description: Any) -> list[TensorSpec]:
    return [leaf for leaf in leaves(description) if isinstance(leaf, TensorSpec) and leaf.sent]


def send(group: Group, tree: Any, peer: int) -> None:
    for tensor in _pack(tree, group.wire):
        group.send(tensor, peer)


def receive(group: Group, peer: int, device: torch.device) -> Any:
    return _unpack(lambda empty: group.receive(empty, peer), group.wire, device)


def broadcast(group: Group, tree: Any, source: int, device: torch.device) -> Any:
    if group.rank != source:
        return _unpack(lambda empty: group.broadcast(empty, source), group.wire, device)
    for tensor in _pack(tree, group.wire):
        group.broadcast(tensor, source)
    return tree


def all_gather(group: Group, tree: Any, device: torch.device) -> list[Any]:
    """Every rank's nested value, without those that are None."""
    if group.size == 1:
        return [tree]
    trees = [broadcast(group, tree, source, device) for source in range(group.size)]
    return [each for each in trees if each is not None]


def _pack(tree: Any, wire: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Serialize `tree` into two tensors: the sizes, then everything else as one run of bytes.

    Each message costs more than a small copy does.
    """
    description, sent = describe(tree)
    text = torch.frombuffer(bytearray(pickle.dumps(description)), dtype=torch.uint8)
    parts = [text, *(tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in sent)]
    body = torch.empty(sum(aligned(len(part)) for part in parts), dtype=torch.uint8, device=wire)
    start = 0
    for part in parts:
        body[start : start + len(part)] = part
        start += aligned(len(part))
    return torch.tensor([len(text), len(body)], device=wire), body


def _unpack(fill: Callable[[torch.Tensor], torch.Tensor], wire: torch.device, device: torch.device) -> Any:
    text_bytes, body_bytes = fill(torch.empty(2, dtype=torch.int64, device=wire)).tolist()
    body = fill(torch.empty(body_bytes, dtype=torch.uint8, device=wire))
    start = aligned(text_bytes)

    def read(spec: TensorSpec) -> torch.Tensor:
        nonlocal start
        part = body[start : start + spec.shape.numel() * spec.dtype.itemsize]
        start += aligned(len(part))
        return part.view(spec.dtype).view(spec.shape).to(device)

    return restore(pickle.loads(body[:text_bytes].cpu().numpy().tobytes()), read)


def aligned(size: int) -> int:
    """Rounded up to whole cache lines, so that a tensor of any dtype can start after it."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT
