"""Checks that the ranks of a user's script are doing the same thing, before any of them reads another's data."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from parallelx.api.guards.divisibility import Divisibility, Division
from parallelx.data.batch import IGNORED_LABEL, TARGETS, Batch, Targets
from parallelx.data.splitting import DividedBatch, is_left_padded, join_batches, split_batch
from parallelx.errors import OutOfStep, UserError
from parallelx.parallel.comm.group import Group
from parallelx.parallel.data.axis import autocast_dtype
from parallelx.parallel.mesh import Mesh
from parallelx.utils.trees import leaves, raw_bytes

_DIFFERENT_CALLS = (
    "The ranks are in different calls of the model, or gave it different settings. Every rank must make each call, "
    "in the same order and the same training mode: look for code that only some ranks reach, or for a GradScaler, "
    "which sees only one rank's overflow."
)
_DIFFERENT_BATCHES = (
    "The ranks were given different batches. Pass every rank the whole global batch, or split the model with "
    'batches="local" to give each data rank its own rows.'
)
_DIFFERENT_ROWS = (
    "Ranks that hold parts of one model were given different batches. Give the sampler num_replicas=model.data_size "
    "and rank=model.data_rank, and seed any augmentation alike."
)
_DIFFERENT_UPDATES = (
    "Some ranks stepped their optimizer and others did not, so their weights are out of sync. torch's GradScaler sees "
    "only one rank's overflow: pass loss_scale to step, and skip the update where the norm from model.clip_grad_norm_ "
    "is not finite."
)
_DIFFERENT_HOOKS = (
    "Only some ranks have a hook on a sharded parameter, and all ranks are needed to gather its gradient. Register it "
    "on every rank."
)


def check_agreement(
    mesh: Mesh, call: Any, inputs: Mapping[str, Any], *, is_local: bool, stepped: bool | None, hooked: list[str]
) -> None:
    """Raise on every rank unless all are in the same `call`, with the same `inputs` where they should be.

    `stepped` is whether this rank's optimizer has stepped since the last call, or None if it never has. `hooked` are
    the shards that have a user's hook.
    """
    if mesh.world.size == 1:
        return
    # Sharded weights are gathered in autocast's dtype.
    autocast = mesh.layout.zero >= 2 and autocast_dtype(mesh.device)
    own = [
        checksum({"call": call, "autocast": autocast}),
        checksum(inputs),
        mesh.pipeline.rank,
        -1 if stepped is None else stepped,
        checksum({"hooked": hooked}),
    ]
    calls, batches, stages, steps, hooks = mesh.world.host.all_gather(torch.tensor(own)).T.tolist()
    if len(set(calls)) > 1:
        raise OutOfStep(_DIFFERENT_CALLS)
    data_ranks = [mesh.row_share(rank) if is_local else () for rank in range(len(batches))]
    if len(set(zip(data_ranks, batches, strict=True))) > len(set(data_ranks)):
        raise UserError(_DIFFERENT_ROWS if is_local else _DIFFERENT_BATCHES)
    # A stage with nothing to train may have no optimizer.
    if {0, 1} <= set(steps) or len(set(zip(stages, steps, strict=True))) > len(set(stages)):
        raise OutOfStep(_DIFFERENT_UPDATES)
    if len(set(zip(stages, hooks, strict=True))) > len(set(stages)):
        raise UserError(_DIFFERENT_HOOKS)


def require_same(group: Group, values: Mapping[str, Any], message: str) -> None:
    """Raise `message` on all ranks of `group` unless they have the same `values`."""
    if group.size > 1 and len(group.host.all_gather(torch.tensor([checksum(values)])).unique()) > 1:
        raise UserError(message)


def checksum(inputs: Mapping[str, Any]) -> int:
    """A CRC of every tensor's and array's bytes and of every plain value. Other objects count by their class."""
    total = 0
    for leaf in leaves(sorted(inputs.items())):
        if isinstance(leaf, torch.Tensor):
            total, leaf = zlib.crc32(raw_bytes(leaf), total), str(leaf.shape)
        elif isinstance(leaf, numpy.ndarray | numpy.generic) and not leaf.dtype.hasobject:
            total, leaf = zlib.crc32(leaf.tobytes(), total), str(leaf.shape)
        is_plain = isinstance(leaf, bool | int | float | str | torch.dtype)
        total = zlib.crc32(repr(leaf if is_plain else type(leaf)).encode(), total)
    return total


def copy_from_first_rank(model: nn.Module, mesh: Mesh) -> None:
    """Give every rank the first one's weights: a head that the checkpoint lacks was drawn differently on each."""
    if mesh.world.size == 1:
        return
    for tensor in (each for each in model.state_dict().values() if not each.is_meta):
        first = mesh.world.broadcast(tensor.clone(memory_format=torch.contiguous_format), 0)
        if not torch.equal(first, tensor):
            tensor.copy_(first)


class _Summary(NamedTuple):
    rows: int
    most_microbatches: int
    targets: dict[Targets, int]
    division: Division
    items_in_batch: float | None


def divide_local(
    batch: Batch, division: Division, mesh: Mesh, join_all: Callable[[list[Batch]], Batch]
) -> tuple[DividedBatch, Division]:
    """This rank's rows as a part of all ranks', and the `division` that holds for them all.

    Only counts are exchanged. The rows themselves travel if the result's `join` is called.
    """
    items = batch.get("num_items_in_batch")
    targets = {kind: batch.count(kind) for kind in TARGETS}
    own = _Summary(batch.rows, 1 if batch.indivisible else batch.rows, targets, division, items and float(items))
    summaries = mesh.data.gather_objects(own)
    sizes = [each.rows for each in summaries]
    filled = [each for each in summaries if each.rows]
    if not filled:
        raise UserError("No data rank was given any rows.")
    if len({each.items_in_batch for each in filled}) > 1:
        raise UserError("num_items_in_batch differs between the data ranks. Drop it, or pass the count over all.")
    divisions = sorted({each.division for each in filled}, key=lambda each: (each.obstacle is None, repr(each)))
    division = divisions[0]
    if len(divisions) > 1 and division.obstacle is None:
        division = Division(obstacle="the model reduces its loss differently on the ranks' rows")

    def join() -> tuple[Batch, DividedBatch]:
        whole = join_all(gather_batches(batch, mesh))
        return whole, split_batch(whole, rank=mesh.data.rank, ranks=mesh.data.size, sizes=sizes)

    held = batch if len(filled) == len(sizes) else own_or_borrowed(batch, sizes, mesh)
    most_microbatches = max(each.most_microbatches for each in filled)
    totals = {kind: sum(each.targets[kind] for each in filled) for kind in TARGETS}
    return DividedBatch(held, batch.rows > 0, most_microbatches, totals.__getitem__, join, is_local=True), division


def join_local(batches: list[Batch], divisibility: Divisibility) -> Batch:
    """All data ranks' rows as one batch, in which each row has the output and the loss that it has on its own rank."""
    batches = [batch for batch in batches if batch.rows]
    tokens: list[Any] = [batch.get("input_ids", batch.get("inputs_embeds")) for batch in batches]
    lengths = [each.shape[1] for each in tokens if each is not None]
    if len(lengths) < len(batches) or len(set(lengths)) < 2 or not is_left_padded(batches):
        return join_batches(batches)
    # Nothing masks padding before a decoder's own inputs.
    if batches[0].config.is_encoder_decoder:
        return join_batches(batches, pad_left=False)
    shortest = batches[lengths.index(min(lengths))]
    needs_positions = shortest.get("position_ids") is None and divisibility.needs_positions(shortest)
    is_shifted = shortest.get("labels") is not None and divisibility.shifts_labels(shortest)
    prepared = []
    for batch, each, length in zip(batches, tokens, lengths, strict=True):
        changes = {}
        if needs_positions:
            changes["position_ids"] = torch.arange(length, device=each.device).expand(batch.rows, -1)
        if is_shifted and length < max(lengths):
            # Nothing predicts a row's first token, until padding comes before it.
            changes["labels"] = batch["labels"].clone()
            changes["labels"][:, 0] = IGNORED_LABEL
        prepared.append(batch.with_options(**changes))
    return join_batches(prepared, pad_left=True)


def own_or_borrowed(batch: Batch, sizes: list[int], mesh: Mesh) -> Batch:
    """The batch, or for a rank without rows one of another's to run as a filler."""
    source = next(rank for rank, rows in enumerate(sizes) if rows)
    lent: Any = {}
    if mesh.data.rank == source:
        lent = batch if batch.indivisible else batch.take(0, 1)
    borrowed = gather_batches(Batch(lent, batch.config), mesh)[source]
    return batch if batch.rows else borrowed


def gather_batches(batch: Batch, mesh: Mesh) -> list[Batch]:
    sent: dict[str, Any] = dict(batch.to(torch.device("cpu")))
    return [Batch(each, batch.config).to(mesh.device) for each in mesh.data.gather_objects(sent)]
