"""Proves splits in one process: run each rank's shard in turn, and the partial outputs must sum to the whole."""

import collections
import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.utils import logging

from parallelx.models.cut import Cut
from parallelx.models.structure import join, owner
from parallelx.parallel.tensor.layers import localise
from parallelx.planning.plan import Split
from parallelx.planning.sketch import LowRank, Sketch, close, repeatably
from parallelx.utils.hooks import replace_forward
from parallelx.utils.trees import tensors

# Called with a scope and one of its `arguments` before that is cut, which is where the ranks would sum its gradient.
Enter = Callable[[str, torch.Tensor], torch.Tensor]
_PROMPT_TOKENS = 4


class Proof:
    """Checks splits by running `run`, the whole sketch or one of its modules, unsplit once and then as each rank.

    A rank's partial output is set aside and the unsplit output passed on, as the sum over ranks would be.
    """

    def __init__(self, sketch: Sketch, run: Callable[[], Any], ranks: int) -> None:
        self._sketch, self._run, self._ranks = sketch, run, ranks
        # The largest relative error in the sums of the last splits that held.
        self.error = 0.0
        self._whole: dict[str, list[torch.Tensor]] = collections.defaultdict(list)
        with contextlib.ExitStack() as stack:
            for name, low_rank in sketch.linears.items():
                self._replace_forward(stack, name, functools.partial(self._record, name, low_rank))
            self._output = tensors(run())[0]

    def first_wrong(self, splits: list[Split]) -> Split | None:
        """The first split that does not hold, or None if all do."""
        if not splits:
            return None
        sums: dict[tuple[str, int], torch.Tensor] = {}
        split_of = {join(scope, str(split.row)): split for split in splits for scope in split.scopes}
        entered = [splits[0]]
        output_holds = True
        for rank in range(self._ranks):
            try:
                with self.as_rank(splits, rank, lambda _, whole: whole, sums, entered):
                    output_holds &= close(tensors(self._run())[0], self._output)
            except Exception:
                # A module that is given the wrong widths can fail in any way at all.
                return entered[-1]
        worst = 0.0
        for row, split in split_of.items():
            for call, whole in enumerate(self._whole[row]):
                if (row, call) not in sums or not close(sums[row, call], whole):
                    return split
                worst = max(worst, float((sums[row, call] - whole).norm() / whole.norm().clamp(min=1e-300)))
        if not output_holds:
            return entered[-1]
        self.error = worst
        return None

    def has_run(self, layer: str) -> bool:
        return bool(self._whole.get(layer))

    def as_rank(
        self, splits: list[Split], rank: int, enter: Enter, sums: dict, entered: list[Split]
    ) -> contextlib.ExitStack:
        """Make the sketch compute as one rank does, until the returned stack is closed.

        Its partial outputs are added to `sums`, and each split to `entered` when it starts to run.
        """
        with contextlib.ExitStack() as stack:
            for split in splits:
                for scope in split.scopes:
                    module = self._sketch.model.get_submodule(scope)
                    stack.enter_context(module.register_forward_pre_hook(lambda *_, at=split: entered.append(at)))
                    # If its attributes cannot be set, this split is the wrong one.
                    entered.append(split)
                    stack.enter_context(localise(module, split, rank, functools.partial(enter, scope)))
                    entered.pop()
                    self._install_shards(stack, split, scope, rank, sums)
            return stack.pop_all()

    def _record(self, name: str, low_rank: LowRank, input: torch.Tensor) -> torch.Tensor:
        self._whole[name].append(low_rank.reduce(input))
        return low_rank.expand(self._whole[name][-1]).to(input.dtype)

    def _install_shards(self, stack: contextlib.ExitStack, split: Split, scope: str, rank: int, sums: dict) -> None:
        model, linears = self._sketch.model, self._sketch.linears
        module = model.get_submodule(scope)
        for name, cut in split.cuts.items():
            holder, attribute = owner(module, name)
            parameter = getattr(holder, attribute)
            stack.callback(setattr, holder, attribute, parameter)
            layer = join(scope, name).rpartition(".")[0]
            # A linear layer's stand-in never reads its weight, which need only have the right shape.
            shard = parameter.narrow(cut.dim, 0, cut.width(rank)) if layer in linears else cut.take(parameter, rank)
            setattr(holder, attribute, nn.Parameter(shard, requires_grad=False))

        def column(low_rank: LowRank, cut: Cut, input: torch.Tensor) -> torch.Tensor:
            return cut.along(-1).take(low_rank(input), rank).contiguous()

        for name in split.columns:
            forward = functools.partial(column, linears[join(scope, name)], split.cuts[f"{name}.weight"])
            self._replace_forward(stack, join(scope, name), forward)

        row_name = join(scope, str(split.row))
        features = split.cuts[f"{split.row}.weight"].index(rank)
        calls = iter(enumerate(self._whole[row_name]))

        def row(input: torch.Tensor) -> torch.Tensor:
            call, whole = next(calls)
            sums[row_name, call] = sums.get((row_name, call), 0) + linears[row_name].reduce(input, features)
            return linears[row_name].expand(whole).to(input.dtype)

        self._replace_forward(stack, row_name, row)

    def _replace_forward(self, stack: contextlib.ExitStack, name: str, forward: Callable) -> None:
        stack.enter_context(replace_forward(self._sketch.model.get_submodule(name), forward))


def decoding_proof(sketch: Sketch, splits: list[Split], ranks: int) -> Proof | None:
    """A proof over two steps of `generate`, or None where those can show nothing that a forward has not.

    transformers' caches take their shapes from the heads that fill them, but a model may size a state of its own by
    its config. And a number that a split divides may be one that only decoding reads.
    """
    model = sketch.model
    if not sketch.continues_tokens:
        return None
    if model._supports_default_dynamic_cache() and not any(split.attributes for split in splits):
        return None
    prompt = sketch.inputs["input_ids"][:1, :_PROMPT_TOKENS]
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False, "num_beams": 1, "use_cache": True}
    options |= {"return_dict_in_generate": True, "output_logits": True}

    def decode() -> torch.Tensor:
        # What `generate` has to say about the planner's prompt is of no use to the user.
        with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as undo:
            undo.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity_error()
            for module in model.modules():
                undo.callback(setattr, module, "training", module.training)
            return torch.stack(repeatably(functools.partial(model.eval().generate, prompt), options).logits)

    try:
        return Proof(sketch, decode, ranks)
    except Exception:
        # It cannot generate unsplit either.
        return None
