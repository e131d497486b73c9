"""Sends nested values between ranks, as a small pickled description and the tensors that are needed."""

import contextlib
import pickle
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from parallelx.parallel.comm.alarm import PeerFailed, alarm
from parallelx.parallel.comm.group import Group
from parallelx.utils.trees import leaves, map_leaves

_ALIGNMENT = 64
# The first message has the length of the description, and as much of that as fits.
_HEAD_BYTES, _LENGTH_BYTES = 4096, 4
# A report of a failure may come while torch's schedule waits for its own messages, which are in lane 0.
_HOST_LANE = 1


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
    alarm.check()
    for carrier, tensor in _pack(tree, group):
        carrier.send(tensor, peer, _lane(carrier))


def receive(group: Group, peer: int, device: torch.device) -> Any:
    alarm.check()
    try:
        return _receive(group, peer, device)
    except PeerFailed:
        alarm.raise_from(channel_from(group, peer))


def send_failure(group: Group, peer: int) -> None:
    """Tell a peer that nothing more will come, by a description of no length."""
    group.host.send(torch.zeros(_HEAD_BYTES, dtype=torch.uint8), peer, _HOST_LANE)


def discard_until_failure(group: Group, peer: int) -> None:
    """Take what a peer still sends before it hears of a failure, since it would wait until that is taken."""
    with contextlib.suppress(PeerFailed):
        while True:
            _receive(group, peer, group.comm_device)


def channel_from(group: Group, peer: int) -> Hashable:
    return group.host.process_group, peer


def _receive(group: Group, peer: int, device: torch.device) -> Any:
    return _unpack(lambda carrier, empty: carrier.receive(empty, peer, _lane(carrier)), group, device)


def _lane(carrier: Group) -> int:
    return 0 if carrier.uses_nccl else _HOST_LANE


def broadcast(group: Group, tree: Any, source: int, device: torch.device) -> Any:
    if group.rank != source:
        return _unpack(lambda carrier, empty: carrier.broadcast(empty, source), group, device)
    for carrier, tensor in _pack(tree, group):
        carrier.broadcast(tensor, source)
    return tree


def all_gather(group: Group, tree: Any, device: torch.device) -> list[Any]:
    """Every rank's nested value, without those that are None."""
    if group.size == 1:
        return [tree]
    trees = [broadcast(group, tree, source, device) for source in range(group.size)]
    return [each for each in trees if each is not None]


def _pack(tree: Any, group: Group) -> list[tuple[Group, torch.Tensor]]:
    """The messages for `tree`, each with its group: the description for the host, then all tensors as one run of bytes.

    Each message costs more than a small copy does.
    """
    description, sent = describe(tree)
    text = pickle.dumps(description)
    text = (len(text).to_bytes(_LENGTH_BYTES) + text).ljust(_HEAD_BYTES)
    head, rest = torch.frombuffer(bytearray(text), dtype=torch.uint8).tensor_split([_HEAD_BYTES])
    body, parts = _body_for(description, group.comm_device)
    for part, tensor in zip(parts, sent, strict=True):
        part.copy_(tensor.detach())
    return [message for message in [(group.host, head), (group.host, rest), (group, body)] if len(message[1])]


def _unpack(fill: Callable[[Group, torch.Tensor], torch.Tensor], group: Group, device: torch.device) -> Any:
    def read(size: int) -> bytes:
        return fill(group.host, torch.empty(size, dtype=torch.uint8)).numpy().tobytes()

    text = read(_HEAD_BYTES)
    if not (length := int.from_bytes(text[:_LENGTH_BYTES])):
        raise PeerFailed
    missing = _LENGTH_BYTES + length - _HEAD_BYTES
    description = pickle.loads(text[_LENGTH_BYTES:] + (read(missing) if missing > 0 else b""))
    body, parts = _body_for(description, group.comm_device)
    if len(body):
        fill(group, body)
    values = iter(parts)
    return restore(description, lambda _: next(values).to(device))


def _body_for(description: Any, device: torch.device) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """An empty run of bytes, and a view of it for each tensor that is sent."""
    specs = sent_specs(description)
    sizes = [spec.shape.numel() * spec.dtype.itemsize for spec in specs]
    body = torch.empty(sum(map(aligned, sizes)), dtype=torch.uint8, device=device)
    parts = zip(body.split(list(map(aligned, sizes))), sizes, specs, strict=True)
    return body, [part[:size].view(spec.dtype).view(spec.shape) for part, size, spec in parts]


def aligned(size: int) -> int:
    """Rounded up to whole cache lines, so that a tensor of any dtype can start after it."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT
