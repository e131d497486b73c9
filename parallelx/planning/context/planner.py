"""Derives a model's context plan: which blocks can work on a part of the sequence, and what in them cannot."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from parallelx.data.batch import Batch, ModelInputs
from parallelx.errors import Unsupported
from parallelx.models.calls import map_arguments, map_outputs, without_cache
from parallelx.models.randomness import batch_norms
from parallelx.models.structure import ancestors, has_parameters, is_adapter_layer, join
from parallelx.parallel.context.attention import attend
from parallelx.parallel.context.blocks import DividedBlocks
from parallelx.parallel.context.mixers import prepare_mixers
from parallelx.parallel.context.partition import ContextPartition
from parallelx.parallel.context.running import Running
from parallelx.planning.context.block_calls import (
    BlockCall,
    BlockCalls,
    RecordedCall,
    ThreadRanks,
    is_in_experts,
    snapshot,
)
from parallelx.planning.plan import BlockPlan, CallLayout, ContextPlan, Exchange
from parallelx.planning.sketch import Sketch, close, unsupported_if_it_fails
from parallelx.utils import progress
from parallelx.utils.hooks import has_users_hooks
from parallelx.utils.trees import tensors

# Two ranks hold three separate spans between them, which is enough to break any code that mixes positions.
_RANKS = 2
# How the names of each sequence's inputs begin, and the input that gives its length.
_SEQUENCES = {"": "input_ids", "decoder_": "decoder_input_ids", "encoder_": "encoder_hidden_states"}
_PRIMES = (13, 19, 23, 29, 31, 37, 41, 43)


class ContextPlanner:
    """Proves a block by running it on two ranks' parts, whose outputs must be those of the whole."""

    def __init__(self, sketch: Sketch) -> None:
        self._sketch = sketch
        self._threads = ThreadRanks(_RANKS)
        self._inputs, outline = _first_run(sketch)
        kinds = collections.defaultdict(list)
        hooked = [
            name for name in outline.blocks if any(map(has_users_hooks, sketch.model.get_submodule(name).modules()))
        ]
        for name, call in outline.blocks.items():
            if name not in hooked:
                kinds[self._kind(name, call)].append(name)
        recorded = BlockCalls(sketch, self._inputs, kept={names[0] for names in kinds.values()}).blocks
        self._kinds: list[BlockPlan] = []
        self._unused = [name for name in sketch.blocks if name not in outline.ran]
        ran_whole = [name for name in sketch.blocks if name in outline.ran and name not in outline.blocks]
        self._whole = {"it has a hook, which expects all positions": hooked, "its input is not a sequence": ran_whole}
        for names in kinds.values():
            progress.report()
            if plan := _BlockPlanner(sketch, names[0], recorded[names[0]], self._threads).plan():
                self._kinds.append(dataclasses.replace(plan, blocks=names))
            else:
                self._whole.setdefault("its own code mixes positions", []).extend(names)

    def draft(self, ranks: int) -> ContextPlan:
        """A quick plan, only for estimates: each kind of block is proved alone, not within the whole model."""
        return self._plan(ranks, self._kinds, self._whole)

    def derive(self, ranks: int) -> ContextPlan:
        """The plan to run. It also holds within the whole model, with padding and without."""
        if self._holds(self._kinds):
            return self.draft(ranks)
        kept: list[BlockPlan] = []
        wrong = []
        for kind in self._kinds:
            if self._holds([*kept, kind]):
                kept.append(kind)
            elif kind.traced and self._holds([*kept, untraced := _without_tracing(kind)]):
                kept.append(untraced)
            else:
                wrong += kind.blocks
        return self._plan(
            ranks, kept, self._whole | {"its split is correct alone, but not within the whole model": wrong}
        )

    def _plan(self, ranks: int, kinds: list[BlockPlan], whole: dict[str, list[str]]) -> ContextPlan:
        whole = {reason: names for reason, names in whole.items() if names}
        if not kinds:
            why = next((f" ({names[0]}: {reason})" for reason, names in whole.items()), "")
            raise Unsupported(f"Context parallelism cannot split any block of this model{why}; use another axis.")
        return ContextPlan(ranks, kinds, whole, self._unused)

    def _kind(self, name: str, call: BlockCall) -> Hashable:
        block = self._sketch.model.get_submodule(name)
        modules = [(path, type(each).__name__) for path, each in block.named_modules()]
        called = [(path, signature) for path, signature in call.signatures.items() if not is_in_experts(path)]
        return repr([modules, called, sorted(call.counting), sorted(call.counting_attention), call.is_cross])

    def _holds(self, kinds: list[BlockPlan]) -> bool:
        inputs = self._inputs
        if not self._holds_on(inputs, kinds):
            return False
        unpadded = {name: torch.ones_like(each) for name, each in inputs.items() if _is_padding_mask(name, each)}
        return not unpadded or self._holds_on(inputs | unpadded, kinds)

    def _holds_on(self, inputs: ModelInputs, kinds: list[BlockPlan]) -> bool:
        model = self._sketch.model
        expected = tensors(self._sketch.run(inputs))[0]
        divided = DividedBlocks(model, ContextPlan(_RANKS, kinds), self._threads, scatters=False, has_dropout=False)

        def as_rank() -> bool:
            with divided.dividing():
                return close(tensors(model(**snapshot(inputs), **without_cache(model)))[0], expected)

        with divided.undo:
            return _on_all_ranks(self._threads, as_rank)


class _BlockPlanner:
    """Finds the innermost modules of one block around which the sequence must be gathered."""

    def __init__(self, sketch: Sketch, name: str, call: BlockCall, threads: ThreadRanks) -> None:
        self._block = sketch.model.get_submodule(name)
        self._call, self._threads = call, threads
        self._partition = ContextPartition.of(threads, call.length)
        handed = {parameter.rpartition(".")[0] for parameter in sketch.handed_weights}
        self._has_kernel = {path for path in call.signatures if join(name, path) in handed}
        # The sketch runs batch norms in evaluation mode. In training, their statistics are over all positions.
        norms = batch_norms(self._block)
        call.counting.update(path for path in call.signatures if self._block.get_submodule(path) in norms)
        self._attention = {path: self._exchanges(path) for path in call.is_cross}

    def plan(self) -> BlockPlan | None:
        signature = self._call.signatures[""]
        is_sequence = signature.arguments and not next(iter(signature.arguments.values())).folded
        if not is_sequence or not ContextPartition.can_divide(self._call.length, _RANKS):
            return None
        if (gathered := self._gathered_in("")) is None:
            return None
        plan = BlockPlan([], signature)
        for path, mixer in gathered.items():
            layers = {child: self._call.signatures[child] for child in self._children(path) if self._is_layer(child)}
            if self._holds(path, BlockPlan([], signature, traced={path: mixer}, per_position=layers)):
                plan.traced[path] = mixer
                plan.per_position |= layers
            else:
                plan.gathered[path] = mixer
        plan.attention = {
            path: proved for path, proved in self._attention.items() if plan.gathered.keys().isdisjoint(ancestors(path))
        }
        plan.unproved = [path for path in self._unproved() if gathered.keys().isdisjoint(ancestors(path))]
        return plan

    def _is_layer(self, path: str) -> bool:
        """Whether the module has weights, and treats each position alone."""
        if not (self._call.signatures[path].arguments and has_parameters(self._block.get_submodule(path))):
            return False
        attends = any(path in ancestors(name) for name in self._attention)
        return not attends and self._gathered_in(path) == {}

    def _gathered_in(self, path: str) -> dict[str, CallLayout] | None:
        """What to gather around, so that the module works on a part; None if it cannot."""
        if path in self._call.counting:
            return None
        if not any(_is_inside(each, path) for each in self._call.counting) and self._holds(path):
            return {}
        if is_in_experts(path):
            return None
        gathered: dict[str, CallLayout] = {}
        for child in self._children(path):
            inner = self._gathered_in(child)
            if inner is None and child in self._has_kernel:
                # A fused kernel would read the child's weights and bypass its `forward`.
                return None
            gathered |= {child: self._call.signatures[child]} if inner is None else inner
        if gathered and self._holds(path, BlockPlan([], CallLayout({}, {}), gathered=gathered)):
            return gathered
        return None

    def _children(self, path: str) -> list[str]:
        """The outermost modules inside `path` that were called. Containers, which never are, are skipped."""
        called = self._call.signatures
        inside = [name for name in called if _is_inside(name, path)]
        return [name for name in inside if not any(_is_inside(name, other) for other in inside)]

    def _holds(self, path: str, mixers: BlockPlan | None = None) -> bool:
        module = self._block.get_submodule(path)
        signature, partition = self._call.signatures[path], self._partition
        exchanges = {self._block.get_submodule(name): proved for name, proved in self._attention.items()}

        def take(known: Any, at: str, value: torch.Tensor) -> torch.Tensor:
            is_whole = known.get(at) and partition.is_whole(value, known[at])
            return partition.take_at(value, known[at]) if is_whole else value

        def as_rank(call: RecordedCall) -> bool:
            given = snapshot((call.args, call.kwargs))
            args, kwargs = map_arguments(functools.partial(take, signature.arguments), module, *given)
            with Running(partition, exchanges=exchanges, must_stay_divided=bool(mixers and mixers.traced)).entered():
                actual = tensors(module(*args, **kwargs))
            expected = tensors(map_outputs(functools.partial(take, signature.outputs), call.output))
            return len(actual) == len(expected) and all(map(_equal, actual, expected))

        with contextlib.ExitStack() as undo:
            if mixers:
                prepare_mixers(self._block, mixers, undo)
            return self._holds_for_calls(as_rank, self._call.calls[path])

    def _holds_for_calls(self, as_rank: Callable[[RecordedCall], bool], calls: list[RecordedCall]) -> bool:
        return all(_on_all_ranks(self._threads, functools.partial(as_rank, call)) for call in calls)

    def _exchanges(self, path: str) -> list[Exchange]:
        """The exchanges with which the module's attention function gives each rank its part of the output."""
        module = self._block.get_submodule(path)
        is_cross = self._call.is_cross[path]

        def as_rank(exchange: Exchange, call: RecordedCall) -> bool:
            args, kwargs = snapshot((call.args, call.kwargs))
            parts = {
                id(each): self._partition.take(each, 2) for each in tensors((args, kwargs))[: 1 if is_cross else 3]
            }
            args = [parts.get(id(each), each) for each in args]
            kwargs = {name: parts.get(id(each), each) for name, each in kwargs.items()}
            assert call.function is not None
            actual = attend(self._partition, [exchange], call.function, module, *args, **kwargs)[0]
            return close(actual, self._partition.take(call.output, 1))

        candidates: list[Exchange] = ["cross"] if is_cross else ["heads", "keys"]
        if any(path in ancestors(each) for each in self._call.counting_attention):
            # A function that counts positions may have a window that the planner's inputs are too short to show.
            candidates = [] if is_cross else ["heads"]
        calls = self._call.attention[path]
        proved = [each for each in candidates if self._holds_for_calls(functools.partial(as_rank, each), calls)]
        if is_cross and not proved:
            self._call.counting.add(path)
        return proved

    def _unproved(self) -> list[str]:
        """The outermost modules that did not run and that could mix positions."""
        idle = [
            path
            for path, module in self._block.named_modules()
            if not any(path in ancestors(name) or not path for name in self._call.signatures)
            if _may_mix(module) and not is_in_experts(path)
            if not any(is_adapter_layer(self._block.get_submodule(outer)) for outer in ancestors(path))
        ]
        return [path for path in idle if not any(_is_inside(path, other) for other in idle)]


def _without_tracing(kind: BlockPlan) -> BlockPlan:
    attention = {path: each for path, each in kind.attention.items() if kind.traced.keys().isdisjoint(ancestors(path))}
    return BlockPlan(kind.blocks, kind.signature, attention, kind.gathered | kind.traced, unproved=kind.unproved)


def _is_inside(name: str, outer: str) -> bool:
    return name != outer and (not outer or outer in ancestors(name))


def _may_mix(module: nn.Module) -> bool:
    is_composite = next(module.children(), None) is not None and has_parameters(module)
    return is_composite or isinstance(module, nn.modules.conv._ConvNd | nn.RNNBase)


def _equal(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return close(actual, expected) if expected.is_floating_point() or expected.is_complex() else actual.equal(expected)


def _on_all_ranks(threads: ThreadRanks, holds: Callable[[], bool]) -> bool:
    try:
        return all(threads.run(holds))
    except Exception:
        # A module that is given a part can fail in any way at all.
        return False


def _first_run(sketch: Sketch) -> tuple[ModelInputs, BlockCalls]:
    """The inputs to plan on, and the blocks' calls on them. Some models insist on the length of their example."""
    with contextlib.suppress(Exception):
        inputs = _at_distinct_lengths(sketch)
        return inputs, BlockCalls(sketch, inputs)
    with unsupported_if_it_fails():
        return sketch.inputs, BlockCalls(sketch, sketch.inputs)


def _at_distinct_lengths(sketch: Sketch) -> ModelInputs:
    """The sketch's inputs with two rows, some padding, and prime lengths that cannot be mistaken for a width."""
    inputs, config = dict(sketch.inputs), sketch.model.config
    if Batch(inputs, config).media_names:
        return inputs
    widths = {size for parameter in sketch.model.parameters() for size in parameter.shape}
    widths |= {value for value in vars(config.get_text_config()).values() if type(value) is int}
    primes = (prime for prime in _PRIMES if widths.isdisjoint({prime, 2 * prime}))
    for prefix, main in _SEQUENCES.items():
        if (ids := inputs.get(main)) is None:
            continue
        taken = torch.arange(next(primes)) % ids.shape[1]
        for name, value in inputs.items():
            is_of_sequence = max(filter(name.startswith, _SEQUENCES), key=len) == prefix
            if is_of_sequence and value.ndim > 1 and value.shape[1] == ids.shape[1]:
                inputs[name] = value[:, taken]
    for name, value in inputs.items():
        if len(value) == 1 and value.ndim > 1:
            inputs[name] = torch.cat([value, value.flip(1)])
    for name, mask in inputs.items():
        if _is_padding_mask(name, mask):
            inputs[name] = torch.ones_like(mask)
            inputs[name][-1, -2:] = 0
    return inputs


def _is_padding_mask(name: str, value: torch.Tensor) -> bool:
    return name in ("attention_mask", "decoder_attention_mask") and value.ndim == 2
