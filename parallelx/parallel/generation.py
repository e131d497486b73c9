"""transformers' own `generate` on a split model, with the same draws as on one device."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from parallelx.data import splitting
from parallelx.data.batch import batch_rows
from parallelx.errors import UserError
from parallelx.parallel.comm import serialize
from parallelx.parallel.dropout import generator_of
from parallelx.parallel.mesh import Mesh


def generate_rows(model: Any, mesh: Mesh, arguments: dict[str, Any], *, gather: bool, in_step: bool) -> Any:
    """Generate for this data rank's rows. `in_step` keeps finished ranks running, for weights that are sharded."""
    batch = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor) and value.ndim > 1}
    settings = arguments.get("generation_config") or model.generation_config

    def setting(name: str) -> Any:
        return arguments.get(name, getattr(settings, name, None))

    if setting("do_sample"):
        # Ranks that drew different tokens would go on to sum outputs for different texts.
        generator = generator_of(mesh.device)
        generator.set_state(mesh.world.broadcast(generator.get_state(), 0))
    if mesh.data.size == 1:
        return model.generate(**arguments)

    (piece,) = splitting.split_batch(batch, rank=mesh.data.rank, ranks=mesh.data.size)
    total = batch_rows(batch)
    first = splitting.own_rows(total, rank=mesh.data.rank, ranks=mesh.data.size).start
    draws = (
        _WholeBatchDraws(first, batch_rows(piece.batch), total) if setting("do_sample") else contextlib.nullcontext()
    )
    with draws:
        output = model.generate(**arguments | piece.batch | ({"synced_gpus": True} if in_step else {}))
    if not gather:
        return None if piece.is_filler else output
    if (setting("num_beams") or 1) > 1 and not isinstance(output, torch.Tensor):
        raise UserError("The scores of a beam search cannot be gathered. Pass gather=False, or ask for tokens only.")
    ends = setting("eos_token_id")
    padding = setting("pad_token_id")
    padding = (ends[0] if isinstance(ends, list) else ends or 0) if padding is None else padding
    return _gather(None if piece.is_filler else output, mesh, padding)


def _gather(output: Any, mesh: Mesh, padding: int) -> Any:
    """Ranks may have stopped at different steps; the shorter outputs are padded."""
    if output is not None and not isinstance(output, torch.Tensor):
        output = type(output)(**{key: output[key] for key in ("sequences", "scores", "logits") if key in output})
    parts = serialize.all_gather(mesh.data, output, mesh.device)
    sequences = [part if isinstance(part, torch.Tensor) else part.sequences for part in parts]
    length = max(tokens.shape[1] for tokens in sequences)
    joined = torch.cat(
        [torch.nn.functional.pad(each, (0, length - each.shape[1]), value=padding) for each in sequences]
    )
    if isinstance(parts[0], torch.Tensor):
        return joined

    def steps(key: str) -> tuple[torch.Tensor, ...]:
        return tuple(
            torch.cat([part[key][step] if step < len(part[key]) else torch.zeros_like(part[key][0]) for part in parts])
            for step in range(max(len(part[key]) for part in parts))
        )

    return type(parts[0])(sequences=joined, **{key: steps(key) for key in parts[0] if key != "sequences"})


class _WholeBatchDraws(TorchFunctionMode):
    """Samples as if the other data ranks' rows were there, so each row gets the draw it would on one device."""

    def __init__(self, first: int, count: int, total: int) -> None:
        super().__init__()
        self._first, self._count, self._total = first, count, total

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.multinomial or len(args[0]) % self._count:
            return func(*args, **(kwargs or {}))
        each = len(args[0]) // self._count
        own = slice(self._first * each, (self._first + self._count) * each)
        probabilities = args[0].new_ones(self._total * each, args[0].shape[1])
        probabilities[own] = args[0]
        return func(probabilities, *args[1:], **(kwargs or {}))[own]
