"""The entry point for planning: from a model and a layout to a `Plan`."""

from pathlib import Path

from torch import nn

from parallelx.config.schema import Layout
from parallelx.data.batch import ModelInputs
from parallelx.errors import UserError
from parallelx.models.four_bit import refuse_sharding
from parallelx.planning.context.planner import ContextPlanner
from parallelx.planning.expert import plan_experts
from parallelx.planning.pipeline import plan_stages
from parallelx.planning.plan import Plan, TensorPlan
from parallelx.planning.plan_file import read_tensor_plan
from parallelx.planning.sketch import Sketch
from parallelx.planning.tensor.backward_proof import WrongSplit
from parallelx.planning.tensor.given_plan import prove_plan
from parallelx.planning.tensor.planner import TensorPlanner
from parallelx.utils import internals


def make_plan(model: nn.Module, layout: Layout, example: ModelInputs) -> Plan:
    """Plan `layout` for a model, whose weights are not read and may be on the meta device."""
    refuse_sharding(model, layout)
    internals.prove("torch")
    internals.prove("transformers")
    if hasattr(model, "peft_config"):
        internals.prove("peft")
    if layout.tensor == layout.pipeline == layout.context == layout.expert == 1:
        return Plan()
    sketch = Sketch.of(model, example)
    return Plan(
        pipeline=plan_stages(sketch, layout) if layout.pipeline > 1 else None,
        tensor=_plan_tensor(model, sketch, layout) if layout.tensor > 1 else None,
        context=ContextPlanner(sketch).derive(layout.context) if layout.context > 1 else None,
        expert=plan_experts(sketch, layout.expert) if layout.expert > 1 else None,
    )


def _plan_tensor(model: nn.Module, sketch: Sketch, layout: Layout) -> TensorPlan:
    planner = TensorPlanner(sketch, layout.tensor)
    if layout.plan is None:
        return planner.derive()
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters(remove_duplicate=False)}
    plan = read_tensor_plan(Path(layout.plan), layout.tensor, shapes)
    try:
        prove_plan(model, sketch, planner, plan)
    except WrongSplit as wrong:
        raise UserError(f"{layout.plan}: {wrong} Or drop parallel.plan to derive a plan.") from wrong
    return planner.explain(plan.splits)
