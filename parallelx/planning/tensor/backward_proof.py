"""Proves that a plan's gradients are summed over the ranks exactly where they have to be.

Between a pair's columns and its row a rank has a *partial* gradient, that of its own heads; everywhere else it has
the *whole* one. A sum turns the first into the second. So a plan is right backward if no partial gradient reaches a
weight that is not summed, and no whole gradient reaches a sum. One run as a rank, with its graph cut at every sum,
shows what each kind reaches.
"""

import contextlib
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from parallelx.models.calls import bound_arguments, without_cache
from parallelx.models.structure import ancestors, join, relative
from parallelx.planning.plan import Split
from parallelx.planning.sketch import Sketch
from parallelx.planning.tensor.proof import Proof
from parallelx.utils.trees import tensors

# A sketch's parameter takes no memory, but its gradient would. Larger ones are watched at their module's output.
_MOST_VALUES = 2**22


class WrongSplit(Exception):
    """Raised for a wrong split in a user's plan. The message names the module, the fault and the fix."""

    def __init__(self, scope: str, why: str) -> None:
        super().__init__(f"the split of {scope} is wrong, for {why}")


@dataclass
class _Probe:
    """A tensor whose gradient is not zero if a gradient reaches what it stands for."""

    tensor: torch.Tensor
    # The full name of a parameter; for a sum, its split's scope.
    name: str
    # If only partial gradients may reach it: what to tell the user when a whole one does.
    if_whole: tuple[str, str] | None = None


def check_backward(sketch: Sketch, proof: Proof, splits: list[Split]) -> None:
    """Raise WrongSplit unless gradients are summed exactly where they have to be.

    `splits` are the paired ones, and have passed the forward proof.
    """
    if not splits:
        return
    with contextlib.ExitStack() as stack, torch.enable_grad(), torch.random.fork_rng(devices=[]):
        graph = _Graph(sketch, splits)
        stack.enter_context(proof.as_rank(splits, 0, graph.sum_argument, sums={}, entered=[]))
        graph.watch(stack)
        torch.default_generator.manual_seed(0)
        output = tensors(sketch.model(**sketch.inputs | without_cache(sketch.model)))[0]
        graph.check(output)


class _Graph:
    def __init__(self, sketch: Sketch, splits: list[Split]) -> None:
        self._sketch = sketch
        self._scopes = [(scope, split) for split in splits for scope in split.scopes]
        self._probes: list[_Probe] = []
        # Where whole gradients start, apart from the output: behind each sum. And where partial ones do.
        self._summed: list[torch.Tensor] = []
        self._row_inputs: list[tuple[str, torch.Tensor]] = []
        self._arguments: dict[str, list[_Probe]] = {}
        self._partial: dict[str, tuple[str, str]] = {}
        for scope, split in self._scopes:
            for name in split.shared:
                why = f"every rank has the whole gradient of {name}, and would add it again. Take it out of `shared`."
                self._partial[join(scope, name)] = scope, why
            for name in split.cuts.keys() - {f"{split.row}.weight"}:
                why = (
                    f"{name} is also used outside the column/row-parallel pair. Drop its cuts, and take its layer out "
                    "of `columns`."
                )
                self._partial[join(scope, name)] = scope, why

    def watch(self, stack: contextlib.ExitStack) -> None:
        model = self._sketch.model
        for path, module in model.named_modules():
            parameters = dict(module.named_parameters(path, recurse=False))
            is_experts = path in self._sketch.experts
            small = {name: each for name, each in parameters.items() if each.numel() <= _MOST_VALUES}
            for name, parameter in small.items():
                if parameter.is_floating_point() and not is_experts:
                    stack.callback(parameter.requires_grad_, False)
                    self._probes.append(_Probe(parameter.requires_grad_(), name, self._partial.get(name)))
            if is_experts or path in self._sketch.linears or len(small) < len(parameters):
                stack.enter_context(module.register_forward_hook(functools.partial(self._tap, list(parameters))))
        for scope, split in self._scopes:
            self._watch_pair(stack, scope, split)

    def _watch_pair(self, stack: contextlib.ExitStack, scope: str, split: Split) -> None:
        module = self._sketch.model.get_submodule(scope)

        def sum_input(_: nn.Module, args: tuple) -> tuple:
            return (self._sum(args[0], scope, None),)

        def sum_outputs(name: str, start: int, stop: int, _: nn.Module, args: tuple, output: torch.Tensor) -> Any:
            why = (
                f"some of the outputs [{start}, {stop}) of {name} have their whole gradient on every rank, and would "
                "add it again. Keep in `shared_outputs` only those that go straight to the heads."
            )
            summed = self._sum(output[..., start:stop], scope, why)
            return torch.cat([output[..., :start], summed, output[..., stop:]], -1)

        def note_arguments(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
            for name, value in bound_arguments(module, args, kwargs).items():
                if isinstance(value, torch.Tensor) and value.requires_grad and name not in split.arguments:
                    self._arguments.setdefault(scope, []).append(_Probe(value, name))

        stack.enter_context(module.register_forward_pre_hook(note_arguments, with_kwargs=True))
        for name in split.columns:
            stack.enter_context(module.get_submodule(name).register_forward_pre_hook(sum_input))
        for name, span in split.shared_outputs.items():
            hook = functools.partial(sum_outputs, name, *span)
            stack.enter_context(module.get_submodule(name).register_forward_hook(hook))
        row = module.get_submodule(str(split.row))
        stack.enter_context(row.register_forward_pre_hook(lambda _, args: self._row_inputs.append((scope, args[0]))))

    def sum_argument(self, scope: str, whole: torch.Tensor) -> torch.Tensor:
        why = (
            "one of its `arguments` is also used outside the column/row-parallel pair, so its gradient would be added "
            "twice. Remove it."
        )
        return self._sum(whole, scope, why) if whole.requires_grad else whole

    def _sum(self, whole: torch.Tensor, scope: str, if_whole: str | None) -> torch.Tensor:
        """Cut the graph where the ranks would sum the gradient."""
        self._summed.append(whole.clone())
        leaf = whole.detach().requires_grad_()
        if if_whole:
            self._probes.append(_Probe(leaf, scope, (scope, if_whole)))
        return leaf.clone()

    def _tap(self, names: list[str], _: nn.Module, args: tuple, output: Any) -> Any:
        """Watch a module's output in place of its parameters."""
        if not isinstance(output, torch.Tensor) or not output.is_floating_point():
            return output
        zeros = torch.zeros(output.shape[-1:], dtype=output.dtype, requires_grad=True)
        self._probes += [_Probe(zeros, name, self._partial.get(name)) for name in names]
        return output + zeros

    def check(self, output: torch.Tensor) -> None:
        whole_only = [probe for probe in self._probes if probe.if_whole is None]
        # One backward from all rows shows whether there is a fault. Only then does each row get its own, to locate it.
        if _reached([input for _, input in self._row_inputs], whole_only):
            for scope, input in self._row_inputs:
                if reached := _reached([input], whole_only):
                    raise WrongSplit(scope, self._why_not_summed(scope, input, reached))
        partial_only = [probe for probe in self._probes if probe.if_whole]
        if reached := _reached([output, *self._summed], partial_only):
            assert reached[0].if_whole is not None
            raise WrongSplit(*reached[0].if_whole)

    def _why_not_summed(self, scope: str, row_input: torch.Tensor, reached: list[_Probe]) -> str:
        inside = [probe.name for probe in reached if scope in ancestors(probe.name)]
        start = "each rank would keep only its own heads' part of the gradient of"
        # Probes are in the order of the run, so the last layer is the one nearest to the row.
        if layers := [layer for name in inside if (layer := name.rpartition(".")[0]) in self._sketch.linears]:
            return (
                f"{start} {relative(layers[-1], scope)}. Cut that layer and add it to `columns`, or list the outputs "
                "of it that all heads read under `shared_outputs`."
            )
        if inside:
            return f"{start} {relative(inside[-1], scope)}. Add it to `shared`."
        if arguments := _reached([row_input], self._arguments.get(scope, [])):
            names = " and ".join(dict.fromkeys(probe.name for probe in arguments))
            return f"{start} {names}, which it gets as arguments. Give what the heads read a cut under `arguments`."
        return f"{start} {reached[-1].name}, which lies outside it. Remove the split."


def _reached(starts: Iterable[torch.Tensor], probes: list[_Probe]) -> list[_Probe]:
    """The probes that a random gradient of `starts` reaches."""
    outputs = [start for start in starts if start.requires_grad]
    if not outputs or not probes:
        return []
    seeds = [torch.randn_like(output) for output in outputs]
    leaves = [probe.tensor for probe in probes]
    gradients = torch.autograd.grad(outputs, leaves, seeds, retain_graph=True, allow_unused=True)
    return [
        probe
        for probe, gradient in zip(probes, gradients, strict=True)
        if gradient is not None and gradient.nan_to_num(0).any()
    ]
