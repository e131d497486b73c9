"""transformers' own `generate` on a split model, with the same draws as on one device."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from parallelx.data.batch import Batch
from parallelx.data.splitting import keep_whole, own_rows, split_batch
from parallelx.models.structure import transformers_model
from parallelx.parallel.comm import serialize
from parallelx.parallel.comm.group import Group
from parallelx.parallel.mesh import Mesh
from parallelx.utils.generators import generator_of
from parallelx.utils.hooks import has_users_hooks
from parallelx.utils.internals import changed

# The prompts are a global batch that the data ranks divide, one that each runs whole, or this rank's own.
Rows = Literal["divided", "whole", "own"]


def generation_setting(model: Any, arguments: dict[str, Any], name: str) -> Any:
    """A setting as `generate` resolves it: from its arguments, the config among them, or the model's."""
    if name in arguments:
        return arguments[name]
    values = (getattr(config, name, None) for config in (arguments.get("generation_config"), model.generation_config))
    return next((value for value in values if value is not None), None)


def prompts_of(model: Any, arguments: dict[str, Any]) -> Batch:
    """The arguments that are tensors for the model, and not settings such as a list of end tokens."""
    settings = vars(model.generation_config)
    prompts = {name: v for name, v in arguments.items() if isinstance(v, torch.Tensor) and name not in settings}
    return Batch(prompts, transformers_model(model).config)


def generate_rows(
    model: Any, mesh: Mesh, arguments: dict[str, Any], *, gather: bool, in_step: bool, rows: Rows = "divided"
) -> Any:
    """Generate on this data rank. `in_step` keeps finished ranks running, for ranks that need each other."""
    samples = generation_setting(model, arguments, "do_sample")
    rank, ranks = mesh.data.rank, mesh.data.size
    if samples or model.training:
        # Ranks that drew different tokens or masks would then sum outputs for different texts.
        generator = generator_of(mesh.device)
        generator.set_state(mesh.world.host.broadcast(generator.get_state(), 0))
    if ranks == 1:
        return model.generate(**arguments)

    prompts = prompts_of(model, arguments)
    options = {name: value for name, value in arguments.items() if name not in prompts}
    if rows == "divided" and prompts.rows:
        batch = split_batch(prompts, rank=rank, ranks=ranks)
        first, total = own_rows(prompts.rows, rank=rank, ranks=ranks).start, prompts.rows
    else:
        batch = keep_whole(prompts, rank=rank)
        sizes = mesh.data.gather_objects(prompts.rows) if rows == "own" and samples else []
        first, total = sum(sizes[:rank]), sum(sizes) or prompts.rows
    is_part = batch.own.rows < total or not batch.is_whole
    with contextlib.ExitStack() as stack:
        if samples and is_part:
            stack.enter_context(_WholeBatchDraws(first, batch.own.rows, total))
        # On one device, finished rows keep drawing samples and getting scores, and so they must here.
        wants_steps = samples or generation_setting(model, arguments, "return_dict_in_generate")
        if in_step or (wants_steps and not batch.is_whole and has_stock_loop(model)):
            is_stock = has_stock_loop(model) and not arguments.get("custom_generate")
            stack.enter_context(_ending_together(transformers_model(model), mesh.data, is_stock=is_stock))
            # A rank's own prompts may have their own length limit, past which it only joins the others' collectives.
            options["synced_gpus"] = rows == "own"
        output = model.generate(**batch.own, **options)
    if not gather or batch.is_whole:
        return output if gather or batch.has_rows else None
    padding = generation_setting(model, arguments, "pad_token_id")
    ends = generation_setting(model, arguments, "eos_token_id")
    if padding is None or (not padding and (generation_setting(model, arguments, "num_beams") or 1) > 1):
        # Beam search takes a padding token of 0 for none.
        padding = 0 if ends is None else torch.as_tensor(ends).flatten()[0]
    return _gather(output if batch.has_rows else None, mesh, int(padding))


def wants_only_greedy_tokens(model: Any, arguments: dict[str, Any]) -> bool:
    """Whether no code but transformers' own greedy loop, which all ranks run alike, gets to see the logits."""
    others = ("do_sample", "return_dict_in_generate", "logits_processor", "stopping_criteria", "custom_generate")
    if any(generation_setting(model, arguments, name) for name in others) or "assistant_model" in arguments:
        return False
    return has_stock_loop(model) and not any(map(has_users_hooks, model.modules()))


def has_stock_loop(model: Any) -> bool:
    """Whether the model decodes with transformers' general loop, and not with one of its own as Whisper does."""
    return type(transformers_model(model)).generate.__module__.startswith("transformers.generation")


@contextlib.contextmanager
def _ending_together(model: Any, group: Group, *, is_stock: bool) -> Iterator[None]:
    """Decode until the rows of every data rank have ended.

    transformers' public `synced_gpus` would reduce over the whole world, on the device, and a stopping criterion can
    only end rows. So this overrides `_has_unfinished_sequences`, and raises if a stock loop never calls it.
    """
    was_asked = False

    def has_unfinished(is_finished: Any, *_: Any, **__: Any) -> bool:
        nonlocal was_asked
        was_asked = True
        return bool(group.host.all_reduce(torch.tensor([float(not is_finished)])))

    if not hasattr(model, "_has_unfinished_sequences"):
        raise changed("transformers", "_has_unfinished_sequences")
    model._has_unfinished_sequences = has_unfinished
    try:
        yield
    finally:
        del model._has_unfinished_sequences
    if is_stock and not was_asked:
        raise changed("transformers", "_has_unfinished_sequences")


def _gather(output: Any, mesh: Mesh, padding: int) -> Any:
    """Join all data ranks' outputs. Those of ranks that stopped earlier are padded."""
    if output is not None and not isinstance(output, torch.Tensor):
        output = type(output)(**{key: output[key] for key in ("sequences", "scores", "logits") if key in output})
    parts = serialize.all_gather(mesh.data, output, mesh.device)
    sequences = [part if isinstance(part, torch.Tensor) else part.sequences for part in parts]
    length = max(tokens.shape[1] for tokens in sequences)
    joined = torch.cat([nn.functional.pad(each, (0, length - each.shape[1]), value=padding) for each in sequences])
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
