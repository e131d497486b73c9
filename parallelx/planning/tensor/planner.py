"""Derives a model's tensor plan: pairs where they can be proved, single layers where not, and the vocabulary."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from parallelx.errors import Unsupported
from parallelx.models.calls import bound_arguments
from parallelx.models.cut import Cut
from parallelx.models.structure import aliases, ancestors, join, output_dim, owner
from parallelx.planning.flow import Flow
from parallelx.planning.plan import Split, TensorPlan
from parallelx.planning.sketch import Sketch, close, repeatably, unsupported_if_it_fails
from parallelx.planning.tensor.pairs import Pair, Unsplittable, find_pairs
from parallelx.planning.tensor.proof import Proof, decoding_proof
from parallelx.planning.tensor.split_pair import column_cuts, numbers, split_pair
from parallelx.utils import progress
from parallelx.utils.scopes import temporarily
from parallelx.utils.trees import map_tensors, tensors


class TensorPlanner:
    """Derives tensor-parallel plans from the data flow of one forward of a sketch."""

    def __init__(self, sketch: Sketch, ranks: int) -> None:
        self._sketch, self._ranks = sketch, ranks
        self._model = sketch.model
        self._blocks = set(sketch.blocks)
        self._aliases = {alias: names for names in aliases(self._model).values() for alias in names}
        self._embeddings = self._token_embeddings()
        self._arguments: dict[str, dict[str, Any]] = {}
        # For each module that returns indices, the tensors that it was first given and those that it returned.
        self._selections: dict[str, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
        # Why a scope is not split in the best way.
        self._reasons: dict[str, str] = {}
        modules = dict(self._model.named_modules())
        scopes = [name for name, module in modules.items() if name in sketch.experts or list(module.children())]
        with (
            unsupported_if_it_fails(),
            sketch.hooks(scopes, before=self._record_arguments),
            sketch.hooks(modules, after=self._record_selection),
        ):
            self._flow = Flow(sketch, [*sketch.linears, *self._embeddings, *sketch.experts])
        self._called = {name for _, name, _ in self._flow.calls}
        self._read_directly = self._find_direct_reads()

    def _find_direct_reads(self) -> set[str]:
        """All names of the parameters that are read outside the layer which holds them."""
        found = set(self._sketch.handed_weights)
        for call in [*self._flow.calls, None]:
            for name in (source.name for source in self._flow.reads(call) if source.call is None):
                if call is None or not any(call[1] in ancestors(alias) for alias in self._aliases[name]):
                    found.add(name)
        return {alias for name in found for alias in self._aliases[name]}

    def draft(self, ranks: int) -> TensorPlan:
        """A quick plan for `ranks`, only for estimates: each split is proved alone, not within the whole model."""
        self._ranks, self._reasons = ranks, {}
        return self._completed(self._paired())

    def derive(self) -> TensorPlan:
        """The plan to run. Its pairs are also proved within the whole model, and in decoding where that can differ."""
        splits = self._paired()
        proof = Proof(self._sketch, self._sketch.run, self._ranks)
        self._drop_wrong(splits, proof, "its split is correct alone, but not within the whole model")
        if decoding := decoding_proof(self._sketch, splits, self._ranks):
            reason = "its split is correct in a forward, but not with generation's cache"
            self._drop_wrong(splits, decoding, reason)
        return self._completed(splits)

    def _drop_wrong(self, splits: list[Split], proof: Proof, reason: str) -> None:
        while wrong := proof.first_wrong(splits):
            splits.remove(wrong)
            self._reasons |= dict.fromkeys(wrong.scopes, reason)

    def _completed(self, splits: list[Split]) -> TensorPlan:
        splits += self._alike({name: name for name in self._sketch.experts}, self.split_experts, self._shapes)
        splits += self._single_layers(taken=TensorPlan(self._ranks, splits).cuts().keys())
        if not splits:
            raise Unsupported("Tensor parallelism cannot split any layer of this model; use the data or pipeline axis.")
        return self.explain(splits)

    def explain(self, splits: list[Split]) -> TensorPlan:
        """The plan of `splits`, with the reason for each matrix that they leave whole."""
        plan = TensorPlan(self._ranks, splits)
        cut = {alias for name in plan.cuts() for alias in self._aliases[name]}
        for name, parameter in self._model.named_parameters():
            if name not in cut and sum(size > 1 for size in parameter.shape) > 1:
                plan.replicated.setdefault(self._why_whole(name), []).append(name)
        for scope, split in plan.by_scope():
            if split.kind == "gathered" and (reason := self._reason(scope)):
                plan.unpaired.setdefault(reason, []).append(scope)
        return plan

    def _paired(self) -> list[Split]:
        free = {name for name in self._sketch.linears if self._is_free(name) and not self._is_tied(name)}
        pairs = find_pairs(self._flow, free, self._blocks)
        taken: set[str] = set()

        def split(pair: Pair) -> Split:
            scope = self._model.get_submodule(pair.scope)
            self._refuse_idle_selection(pair)
            found = split_pair(self._sketch, self._flow, pair, self._arguments.get(pair.scope, {}), self._ranks)
            idle = [name for name, _ in scope.named_modules(prefix=pair.scope) if name in free - self._called]
            if idle and found.attributes:
                raise Unsplittable("it has layers that the job's inputs do not use, and that need its whole width")
            return found

        def kind(pair: Pair) -> Hashable:
            arguments = self._arguments.get(pair.scope, {})
            given = tuple((name, getattr(value, "shape", None)) for name, value in arguments.items())
            counts = tuple(numbers(self._model.get_submodule(pair.scope)).items())
            layers = dataclasses.replace(pair, scope="", outside=frozenset())
            selects = any(pair.scope in ancestors(name) for name in self._selections)
            return layers, bool(pair.outside), self._shapes(pair.scope), counts, given, selects

        splits = []
        for found in self._alike({pair: pair.scope for pair in pairs}, split, kind):
            layers = {join(scope, name) for scope in found.scopes for name in [*found.columns, str(found.row)]}
            if taken.isdisjoint(layers):
                taken |= layers
                splits.append(found)
        return splits

    def _refuse_idle_selection(self, pair: Pair) -> None:
        """Raise Unsplittable if the pair's heads would select keys on longer inputs than the planner's.

        Sparse attention keeps every key of a short input, so a proof on one says nothing of how it picks keys.
        """
        columns = {join(pair.scope, name) for name in pair.columns}

        def from_columns(values: list[torch.Tensor]) -> bool:
            return any(source.name in columns for value in values for source in self._flow.sources_of(value))

        for name, (given, returned) in self._selections.items():
            if pair.scope in ancestors(name) and from_columns(given) and not from_columns(returned):
                raise Unsplittable("its sparse attention selects keys only on longer inputs than the planner tests")

    def split_experts(self, name: str) -> Split:
        if not self._is_free(name):
            raise Unsplittable("its weights are used outside it")
        return _split_experts(self._sketch, name, self._arguments.get(name, {}), self._ranks)

    def _alike(
        self, scopes: dict[Any, str], split: Callable[[Any], Split], kind: Callable[[Any], Hashable]
    ) -> list[Split]:
        """Derive one split for each kind of scope, so that the search does not grow with the model's depth."""
        kinds = collections.defaultdict(list)
        for item in scopes:
            kinds[kind(item)].append(item)
        splits = []
        for items in kinds.values():
            names = [scopes[item] for item in items]
            progress.report()
            try:
                splits.append(dataclasses.replace(split(items[0]), scopes=names))
            except Unsplittable as reason:
                self._reasons |= dict.fromkeys(names, str(reason))
        return splits

    def _single_layers(self, taken: Any) -> list[Split]:
        """Split the embeddings, the head, and block layers in no pair. Tied layers split together or not at all."""
        cuts: dict[str, Cut] = {}
        for name, module in self._model.named_modules():
            if f"{name}.weight" in self._aliases and f"{name}.weight" not in taken and self._splits_alone(name, module):
                dim = output_dim(module) or 0
                cuts[name] = Cut.even(dim, module.weight.shape[dim], self._ranks)
        cut_of = {id(self._model.get_submodule(name)): cut for name, cut in cuts.items()}
        splits: dict[Hashable, Split] = {}
        for name, cut in cuts.items():
            holders = [owner(self._model, alias)[0] for alias in self._aliases[f"{name}.weight"]]
            if all(cut_of.get(id(holder)) == cut for holder in holders):
                own = column_cuts(self._model.get_submodule(name), cut)
                split = Split("embedding" if name in self._embeddings else "gathered", [], own)
                splits.setdefault((split.kind, *own.items()), split).scopes.append(name)
        return list(splits.values())

    def _splits_alone(self, name: str, module: Any) -> bool:
        if name in self._embeddings:
            return self._is_free(name) and len(module.weight) >= self._ranks and is_lookup(module)
        if name not in self._sketch.linears or not self._is_free(name):
            return False
        dim = output_dim(module) or 0
        outputs, inputs = module.weight.shape[dim], module.weight.shape[1 - dim]
        is_head = module is self._model.get_output_embeddings() or self._is_tied(name)
        # A router or a gate is too small to repay a collective.
        is_large = outputs >= 8 and outputs * 16 >= inputs and not self._blocks.isdisjoint(ancestors(name))
        return outputs >= self._ranks and (is_head or is_large)

    def _token_embeddings(self) -> list[str]:
        """The embeddings of the vocabulary. Tables of positions or token types are left out, even if as long."""
        vocabulary = getattr(self._model.config.get_text_config(), "vocab_size", None)
        return [
            name
            for name, module in self._model.named_modules()
            if isinstance(module, nn.Embedding)
            and module.num_embeddings == vocabulary
            and not any(word in name.rpartition(".")[2] for word in ("pos", "type"))
        ]

    def _is_free(self, name: str) -> bool:
        """Whether the module's parameters are used through its own `forward` alone."""
        return self._read_directly.isdisjoint(key for key, _ in self._model.get_submodule(name).named_parameters(name))

    def _is_tied(self, name: str) -> bool:
        return len({id(owner(self._model, alias)[0]) for alias in self._aliases[f"{name}.weight"]}) > 1

    def _shapes(self, scope: str) -> Hashable:
        module = self._model.get_submodule(scope)
        return id(type(module)), tuple((name, parameter.shape) for name, parameter in module.named_parameters())

    def _reason(self, name: str) -> str | None:
        return next((self._reasons[scope] for scope in ancestors(name) if scope in self._reasons), None)

    def _why_whole(self, name: str) -> str:
        module = name.rpartition(".")[0]
        if module in self._sketch.linears or module in self._embeddings:
            if not self._is_free(module):
                return "the model reads the weight itself, not through its layer"
            return "too small, or outside the blocks: a collective would cost more than the split saves"
        return self._reason(module) or "not a linear layer, token embedding or stack of experts"

    def _record_arguments(self, name: str, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if name not in self._arguments:
            self._arguments[name] = bound_arguments(module, args, kwargs)

    def _record_selection(self, name: str, _: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        if (returned := tensors(output)) and not returned[0].is_floating_point():
            self._selections.setdefault(name, (tensors((args, kwargs)), returned))


def is_lookup(embedding: Any) -> bool:
    """Whether shifting a token and the table together leaves the output alone, as a rank's shard relies on."""
    if len(list(embedding.parameters())) > 1:
        # Any other parameter, such as that of a built-in norm, would get the gradient of one rank's tokens only.
        return False
    if embedding.scale_grad_by_freq:
        # The tokens of other ranks are looked up in a shard's first row, and would count toward its frequency.
        return False
    whole, last = embedding.weight, len(embedding.weight) - 1
    try:
        expected = embedding(torch.tensor([[last - 1, last]]))
        with temporarily(embedding, weight=nn.Parameter(whole[-2:], requires_grad=False), padding_idx=None):
            return embedding.max_norm is None and close(embedding(torch.tensor([[0, 1]])), expected)
    except Exception:
        return False


def _split_experts(sketch: Sketch, name: str, arguments: dict[str, Any], ranks: int) -> Split:
    """Prove a packing on the sketch's narrowed experts, and return its cuts at their real width."""
    module, stack = sketch.model.get_submodule(name), sketch.experts[name]
    if not arguments:
        raise Unsplittable("its experts did not run")
    if stack.width < ranks * stack.unit:
        raise Unsplittable(f"its experts are too narrow for {ranks} shards that keep the alignment of grouped_mm")
    whole = repeatably(module, map_tensors(torch.clone, arguments))
    # Biases added after the last matmul are not cut. Each rank adds an equal part of them.
    scaled = [key for key, _ in module.named_parameters(recurse=False) if key not in stack.dims]

    def partial_output(cuts: dict[str, Cut], rank: int) -> Any:
        stored = module._parameters
        own = {key: cut.take(stored[key], rank) for key, cut in cuts.items()}
        own |= {key: stored[key] / ranks for key in scaled}
        with temporarily(module, _parameters=stored | own):
            return repeatably(module, map_tensors(torch.clone, arguments))

    for interleaved in (False, True):
        cuts = stack.cuts(stack.narrow_width, ranks, interleaved=interleaved)
        with contextlib.suppress(RuntimeError, TypeError):
            total = sum(partial_output(cuts, rank) for rank in range(ranks))
            if isinstance(whole, torch.Tensor) and close(torch.as_tensor(total), whole):
                aligned = stack.cuts(stack.width, ranks, interleaved=interleaved, unit=stack.unit)
                return Split("experts", [name], aligned, shared=scaled)
    raise Unsplittable("the ranks' partial outputs do not sum to the whole")
