"""Derives a model's expert plan: the stacks of experts that can be spread over ranks."""

from typing import Any

import torch

from parallelx.data.media import is_multimodal
from parallelx.errors import ConfigError, Unsupported
from parallelx.models.calls import routed_arguments
from parallelx.models.cut import spans
from parallelx.models.structure import transformers_model
from parallelx.planning.plan import ExpertPlan
from parallelx.planning.sketch import Sketch, close, unsupported_if_it_fails
from parallelx.utils.scopes import temporarily
from parallelx.utils.trees import map_tensors


def plan_experts(sketch: Sketch, ranks: int) -> ExpertPlan:
    """Each stack is proved: its shards of experts, each on the tokens that chose them, must give its own output."""
    plan, model = ExpertPlan(ranks, {}), transformers_model(sketch.model)
    # A tower does not run on a rank whose rows have no image, and its peers would wait for it.
    always_run = set(model.get_decoder().modules() if is_multimodal(model.config) else model.modules())
    calls = _first_calls(sketch)
    for name in sketch.experts:
        module = sketch.model.get_submodule(name)
        if name not in calls or module not in always_run:
            reason = "its experts do not run on every input"
        elif name.endswith(".base_layer"):
            reason = "an adapter computes its weights"
        elif not _holds(module, calls[name]):
            reason = "its experts are not a per-token function of hidden states, expert indices and routing weights"
        else:
            plan.stacks[name] = module.num_experts
            continue
        plan.whole.setdefault(reason, []).append(name)
    if not plan.stacks:
        why = next(iter(plan.whole), "it has no stacked experts")
        raise Unsupported(f"The expert axis cannot split this model: {why}; use the data or tensor axis.")
    if (fewest := min(plan.stacks.values())) < ranks:
        raise ConfigError([f"parallel.expert={ranks}, but a layer has only {fewest} experts. Lower it."])
    return plan


def _first_calls(sketch: Sketch) -> dict[str, list[Any]]:
    """Each stack's arguments, in the order of its signature."""
    calls: dict[str, list[Any]] = {}

    def note(name: str, module: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        calls.setdefault(name, map_tensors(torch.clone, routed_arguments(module, args, kwargs)))

    with sketch.hooks(sketch.experts, before=note), unsupported_if_it_fails():
        sketch.run()
    return calls


@torch.no_grad()
def _holds(module: Any, arguments: list[Any]) -> bool:
    count = getattr(module, "num_experts", 0)
    is_stacked = all(each.shape[:1] == (count,) for each in module.parameters(recurse=False))
    if len(arguments) != 3 or not is_stacked or next(module.buffers(), None) is not None:
        return False
    try:
        tokens, chosen, weights = arguments
        expected = module(tokens.clone(), chosen, weights)
        total = torch.zeros_like(tokens)
        for start, stop in spans(count, 2):
            token, slot = ((chosen >= start) & (chosen < stop)).nonzero().flip(0).T
            if not len(token):
                continue
            shard = {key: None if each is None else each[start:stop] for key, each in module._parameters.items()}
            with temporarily(module, _parameters=shard, num_experts=stop - start):
                own = module(tokens[token], chosen[token, slot, None] - start, weights.new_ones(len(token), 1))
            total.index_add_(0, token, own * weights[token, slot, None].to(own.dtype))
        return tokens.ndim == 2 and close(total, expected)
    except Exception:
        # A module that is given other shapes can fail in any way at all.
        return False
