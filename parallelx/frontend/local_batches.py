"""`batches="local"`: what the data ranks must tell each other when each is given its own rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from parallelx.data.batch import IGNORED_LABEL, TARGETS, Batch, Targets
from parallelx.data.joining import is_left_padded, join_batches
from parallelx.data.splitting import DividedBatch, split_batch
from parallelx.errors import UserError
from parallelx.frontend.divisibility import Divisibility, Division
from parallelx.parallel.mesh import Mesh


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
