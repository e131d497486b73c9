"""Proves splits in one process: run each rank's share in turn, and the partial outputs must sum to the whole."""

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from parallelx.models.cut import Cut
from parallelx.models.structure import join, owner
from parallelx.planning.localise import localise
from parallelx.planning.plan import Split
from parallelx.planning.sketch import LowRank, Sketch
from parallelx.utils.trees import tensors

# Many models compute norms and softmax in float32 whatever their dtype. A wrong split is off by about one.
_TOLERANCE = 1e-4
# Models rule tokens and positions out with -inf, or with the lowest number of a dtype.
_MASKED = 1e30

# Is handed a scope and one of its `arguments` before that is cut, where the ranks would sum its gradient.
Enter = Callable[[str, torch.Tensor], torch.Tensor]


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
            for name, product in sketch.linears.items():
                self._replace_forward(stack, name, functools.partial(self._record, name, product))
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
                with self._as_rank(splits, rank, sums, entered, lambda _, whole: whole):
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

    def as_rank(self, splits: list[Split], rank: int, enter: Enter) -> contextlib.ExitStack:
        """Make the sketch compute as one rank does, until the returned stack is closed."""
        return self._as_rank(splits, rank, {}, [], enter)

    def _as_rank(
        self, splits: list[Split], rank: int, sums: dict, entered: list[Split], enter: Enter
    ) -> contextlib.ExitStack:
        with contextlib.ExitStack() as stack:
            for split in splits:
                for scope in split.scopes:
                    module = self._sketch.model.get_submodule(scope)
                    stack.enter_context(module.register_forward_pre_hook(lambda *_, at=split: entered.append(at)))
                    # If its attributes cannot be set, this split is the wrong one.
                    entered.append(split)
                    stack.enter_context(localise(module, split, rank, functools.partial(enter, scope)))
                    entered.pop()
                    self._become(stack, split, scope, rank, sums)
            return stack.pop_all()

    def _record(self, name: str, product: LowRank, input: torch.Tensor) -> torch.Tensor:
        self._whole[name].append(product.reduce(input))
        return product.expand(self._whole[name][-1]).to(input.dtype)

    def _become(self, stack: contextlib.ExitStack, split: Split, scope: str, rank: int, sums: dict) -> None:
        model, linears = self._sketch.model, self._sketch.linears
        module = model.get_submodule(scope)
        for name, cut in split.cuts.items():
            holder, attribute = owner(module, name)
            parameter = getattr(holder, attribute)
            stack.callback(setattr, holder, attribute, parameter)
            layer = join(scope, name).rpartition(".")[0]
            # A linear layer's stand-in never reads its weight, which need only have the right shape.
            share = parameter.narrow(cut.dim, 0, cut.width(rank)) if layer in linears else cut.take(parameter, rank)
            setattr(holder, attribute, nn.Parameter(share, requires_grad=False))

        def column(product: LowRank, cut: Cut, input: torch.Tensor) -> torch.Tensor:
            return cut.along(-1).take(product(input), rank).contiguous()

        for name in split.columns:
            forward = functools.partial(column, linears[join(scope, name)], split.cuts[f"{name}.weight"])
            self._replace_forward(stack, join(scope, name), forward)

        row_name = join(scope, str(split.row))
        features, calls = split.cuts[f"{split.row}.weight"].index(rank), iter(enumerate(self._whole[row_name]))

        def row(input: torch.Tensor) -> torch.Tensor:
            call, whole = next(calls)
            sums[row_name, call] = sums.get((row_name, call), 0) + linears[row_name].reduce(input, features)
            return linears[row_name].expand(whole).to(input.dtype)

        self._replace_forward(stack, row_name, row)

    def _replace_forward(self, stack: contextlib.ExitStack, name: str, forward: Callable) -> None:
        module = self._sketch.model.get_submodule(name)
        stack.callback(setattr, module, "forward", module.forward)
        module.forward = forward


def close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether the tensors have one shape and agree in relative norm, within the proof's tolerance."""
    if actual.shape != expected.shape:
        return False
    # Masked entries would swamp the norm, so they need only be masked on both sides. A NaN proves nothing, and fails.
    kept = ~(expected.abs() >= _MASKED)
    if not (actual[~kept].abs() >= _MASKED).all():
        return False
    return bool((actual - expected)[kept].norm() <= _TOLERANCE * expected[kept].norm())
