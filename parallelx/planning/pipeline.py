"""Cuts a model into pipeline stages, by the calls that its own `forward` makes."""

import collections
import contextlib
import functools
import itertools
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin

from parallelx.config.schema import Layout
from parallelx.data.batch import ModelInputs
from parallelx.errors import ConfigError, Unsupported
from parallelx.models.randomness import is_dropout
from parallelx.models.structure import aliases, ancestors, common_ancestor, is_adapter_layer
from parallelx.planning.flow import Flow, Origin
from parallelx.planning.plan import GENERATION, Call, PipelinePlan, Stage
from parallelx.planning.sketch import Sketch, unsupported_if_it_fails
from parallelx.utils.trees import tensors

# A lookup multiplies nothing, but its table takes memory, and time in every update.
_EMBEDDING_COST = 0.1
# `generate` may give these to any model, and they bring no module into play.
_ORDINARY = ("input_ids", "attention_mask", "position_ids")


def follow_units(sketch: Sketch) -> tuple[Flow, collections.Counter[str]]:
    """Run the sketch, and return what each unit reads and costs, which no layout changes.

    A unit is a module that runs on one stage only.
    """
    units = _units(sketch)
    costs: collections.Counter[str] = collections.Counter()

    def count(unit: str, module: nn.Module, _: Any, output: Any) -> None:
        """Add the module's multiplications to its unit's."""
        if not (outputs := tensors(output)) or outputs[0].ndim < 2:
            return
        features = outputs[0].shape[1 if isinstance(module, nn.modules.conv._ConvNd) else -1]
        size = sum(parameter.numel() for parameter in module.parameters(recurse=False) if parameter.ndim > 1)
        weight = _EMBEDDING_COST if isinstance(module, nn.Embedding) else 1
        costs[unit] += int(size * weight) * (outputs[0].numel() // max(features, 1))

    with unsupported_if_it_fails(), contextlib.ExitStack() as hooks:
        for unit in units:
            for module in sketch.model.get_submodule(unit).modules():
                hooks.enter_context(module.register_forward_hook(functools.partial(count, unit)))
        return Flow(sketch, units, encoder=_encoder_name(sketch.model)), costs


def plan_stages(
    sketch: Sketch, layout: Layout, followed: tuple[Flow, collections.Counter[str]] | None = None
) -> PipelinePlan:
    """Cut the model into stages of balanced cost, or at `stage_layers`. `followed` is from `follow_units`."""
    model = sketch.model
    flow, costs = followed or follow_units(sketch)
    layers = _layers(flow.calls, set(sketch.blocks))
    repeats = collections.Counter(name for _, name, _ in flow.calls)
    layer_costs = [sum(costs[name] / repeats[name] for _, name, _ in layer) for layer in layers]
    bounds = _bounds(layer_costs, _allowed_cuts(flow, layers), layout)
    calls = [[call for layer in layers[start:stop] for call in layer] for start, stop in itertools.pairwise(bounds)]
    reads, output_counts = _reads(flow, calls), flow.output_counts
    inputs, added = _generation_inputs(sketch)
    if added and (generating := _follow_generation(sketch, inputs)):
        placed = _placed_alike(generating, calls)
        # In front, because a stage's last call is where an ordinary forward stops.
        calls = [more + own for more, own in zip(placed, calls, strict=True)]
        reads = [more | own for more, own in zip(_reads(generating, placed), reads, strict=True)]
        output_counts = output_counts | generating.output_counts
    else:
        added = ()

    first_name = {alias: name for name, names in aliases(model).items() for alias in names}
    held = [
        {source.name for source in sources if source.call is None}
        | {first_name[p] for _, name, _ in stage for p, _ in model.get_submodule(name).named_parameters(prefix=name)}
        for stage, sources in zip(calls, reads, strict=True)
    ]
    # Parameters that nothing uses still belong in a checkpoint.
    held[-1] |= set(first_name.values()).difference(*held)

    # Positions are small, and decoding may read those that a forward over whole sequences does not.
    positions = {(call, out) for call, out in flow.discrete_outputs if call[1] not in sketch.blocks}
    stages = []
    for index, (start, stop) in enumerate(itertools.pairwise(bounds)):
        wanted = {(source.call, source.output) for later in reads[index + 1 :] for source in later}
        made = {(call, out) for earlier in calls[: index + 1] for call in earlier for out in range(output_counts[call])}
        stages.append(
            Stage(
                rank=_rank_of(index, layout),
                calls=calls[index],
                blocks=stop - start,
                cost=sum(layer_costs[start:stop]) / max(sum(layer_costs), 1),
                parameters=[name for name in dict.fromkeys(first_name.values()) if name in held[index]],
                unneeded=made - wanted - positions,
            )
        )
    return PipelinePlan(stages, _encoder_name(model), added)


def _reads(flow: Flow, calls: list[list[Call]]) -> list[set[Origin]]:
    """What each stage reads. The last one also makes the model's output."""
    reads = [{source for call in stage for source in flow.reads(call)} for stage in calls]
    reads[-1].update(flow.reads(None))
    return reads


def _follow_generation(sketch: Sketch, inputs: ModelInputs) -> Flow | None:
    """The flow of a step of `generate`, or None if the model cannot take one."""
    # Not in float64, which such a path need not survive even if the ordinary one does.
    narrower = Sketch(sketch.model, sketch.inputs, torch.float32)
    with contextlib.suppress(Exception):
        return Flow(narrower, _units(narrower), entry=GENERATION, inputs=inputs)
    return None


def _placed_alike(flow: Flow, planned: list[list[Call]]) -> list[list[Call]]:
    """Assign another flow's calls to stages: where they are planned, or else with the call before them."""
    stage_of = {call[1:]: index for index, stage in enumerate(planned) for call in stage}
    planned_counts = collections.Counter(name for name, _ in stage_of)
    counts = collections.Counter(name for _, name, _ in flow.calls)
    placed: list[list[Call]] = [[] for _ in planned]
    stage = 0
    for call in flow.calls:
        # If a module is called more often here, as a shared dropout may be, its calls cannot be matched by number.
        if counts[call[1]] == planned_counts[call[1]]:
            stage = max(stage, stage_of[call[1:]])
        placed[stage].append(call)
    return placed


def _units(sketch: Sketch) -> list[str]:
    """The modules that run on one stage only. The code between them runs on every stage that gets that far."""
    units = dict.fromkeys(sketch.blocks)
    around_blocks = {outer for block in sketch.blocks for outer in ancestors(block)}
    for name, module in sketch.model.named_modules():
        if name in around_blocks or not units.keys().isdisjoint(ancestors(name)):
            continue
        # Two stages would draw different masks, or update different copies of a stored buffer.
        is_leaf = next(module.children(), None) is None and (bool(module.state_dict()) or is_dropout(module))
        # Which of its children such a wrapper calls depends on the adapter that is active.
        if is_leaf or is_adapter_layer(module):
            units[name] = None
    return list(units)


def _encoder_name(model: Any) -> str | None:
    if not model.config.is_encoder_decoder:
        return None
    return next(name for name, module in model.named_modules() if module is model.get_encoder()) or None


def _layers(calls: list[Call], blocks: set[str]) -> list[list[Call]]:
    """One list per call of a block, with the calls around it that belong to it: embeddings, final norm, head."""
    positions = [index for index, call in enumerate(calls) if call[1] in blocks]
    starts = [0]
    for previous, following in itertools.pairwise(positions):
        start = previous + 1
        for index in range(previous + 1, following):
            before, after = (common_ancestor([calls[index][1], calls[other][1]]) for other in (previous, following))
            if len(before) > len(after):
                start = index + 1
        starts.append(start)
    return [calls[start:stop] for start, stop in itertools.pairwise([*starts, len(calls)])]


def _allowed_cuts(flow: Flow, layers: list[list[Call]]) -> list[int]:
    """The layers at which a new stage may start.

    Only what a call returns can be sent on. Layers that share a value any other way must stay together.
    """
    layer_of = {call: index for index, layer in enumerate(layers) for call in layer}
    allowed = set(range(1, len(layers)))
    for call, index in [*layer_of.items(), (None, len(layers) - 1)]:
        for source in flow.reads(call):
            if source.call is not None and source.output is None:
                allowed -= set(range(layer_of[source.call] + 1, index + 1))
    return sorted(allowed)


def _bounds(costs: list[float], allowed: list[int], layout: Layout) -> list[int]:
    """Where each stage starts, and where the last one ends."""
    count, total = layout.stages, len(costs)
    if total < count:
        fix = "parallel.pipeline or choose parallel.schedule=1f1b" if count > layout.pipeline else "parallel.pipeline"
        raise ConfigError([f"The layout has {count} pipeline stages, but the model has {total} layers. Lower {fix}."])
    if layout.stage_layers:
        bounds = [0, *itertools.accumulate(layout.stage_layers)]
        if bounds[-1] != total:
            raise ConfigError([f"parallel.stage_layers adds up to {bounds[-1]}; make it the model's {total} layers."])
        if not set(bounds[1:-1]) <= set(allowed):
            raise ConfigError(
                [f"parallel.stage_layers separates layers that share values. Cut after one of {allowed}."]
            )
        return bounds
    if len(allowed) < count - 1:
        raise Unsupported(f"The model's layers share values that they do not return, so it cannot form {count} stages.")
    prefix = [0.0, *itertools.accumulate(costs)]
    # For each end, the cuts with the least sum of squared stage costs: that evens out all stages, not only the worst.
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [0])}

    def extended_to(end: int) -> tuple[float, list[int]]:
        earlier = ((start, score, cuts) for start, (score, cuts) in best.items() if start < end)
        return min((score + (prefix[end] - prefix[start]) ** 2, [*cuts, end]) for start, score, cuts in earlier)

    for _ in range(count - 1):
        best = {end: extended_to(end) for end in allowed if end > min(best)}
    return extended_to(total)[1]


def _rank_of(stage: int, layout: Layout) -> int:
    turn, rank = divmod(stage, layout.pipeline)
    return layout.pipeline - 1 - rank if turn and layout.schedule == "zbv" else rank


def _generation_inputs(sketch: Sketch) -> tuple[ModelInputs, tuple[str, ...]]:
    """The inputs of a decoder's first step, and the names of those that it makes up, such as XLNet's targets."""
    model = sketch.model
    if not sketch.continues_tokens or model.config.is_encoder_decoder:
        return {}, ()
    if type(model).prepare_inputs_for_generation is GenerationMixin.prepare_inputs_for_generation:
        return {}, ()
    try:
        prepared = model.prepare_inputs_for_generation(sketch.inputs["input_ids"])
    except Exception:
        return {}, ()
    inputs = {name: value for name, value in prepared.items() if isinstance(value, torch.Tensor)}
    return inputs, tuple(name for name in inputs if name not in (*_ORDINARY, *sketch.inputs))
