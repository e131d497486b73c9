"""Plans for many layouts of one model, sharing the work that does not depend on the layout."""

import functools
from typing import Any

from parallelx.config.schema import Layout
from parallelx.data.batch import ModelInputs
from parallelx.planning.context import ContextPlanner
from parallelx.planning.expert_axis import plan_experts
from parallelx.planning.plan import ExpertPlan, PipelinePlan, Plan, TensorPlan
from parallelx.planning.sketch import Sketch
from parallelx.planning.stages import follow_units, plan_stages
from parallelx.planning.tensor import TensorPlanner

# The planner's own rows would keep a model this large busy for many seconds.
LARGE_MODEL_PARAMETERS = 2 * 10**9
_FEW_TOKENS = 3


class Drafts:
    """Makes and caches draft plans, which are for estimates and are never run.

    A draft skips the proof of all splits together, which takes a whole forward for each rank.
    """

    def __init__(self, meta_model: Any, example: ModelInputs) -> None:
        self._meta_model, self._example = meta_model, example
        self._tensor: dict[int, TensorPlan] = {}
        self._expert: dict[int, ExpertPlan] = {}
        self._pipeline: dict[tuple, PipelinePlan] = {}

    def plan(self, layout: Layout) -> Plan:
        """The draft plan for `layout`. Raises what the planner does for a layout that the model cannot take."""
        stages = (layout.pipeline, layout.schedule, *(layout.stage_layers or []))
        if layout.pipeline > 1 and stages not in self._pipeline:
            self._pipeline[stages] = plan_stages(self._sketch, layout, self._units)
        if layout.tensor > 1 and layout.tensor not in self._tensor:
            self._tensor[layout.tensor] = self._tensor_planner.draft(layout.tensor)
        if layout.expert > 1 and layout.expert not in self._expert:
            self._expert[layout.expert] = plan_experts(self._sketch, layout.expert)
        context = self._context_planner.draft(layout.context) if layout.context > 1 else None
        tensor, expert = self._tensor.get(layout.tensor), self._expert.get(layout.expert)
        return Plan(tensor, self._pipeline.get(stages), context, expert)

    @functools.cached_property
    def _sketch(self) -> Sketch:
        example = self._example
        if "input_ids" in example and self._meta_model.num_parameters() > LARGE_MODEL_PARAMETERS:
            example = {name: value[:, :_FEW_TOKENS] if value.ndim == 2 else value for name, value in example.items()}
        return Sketch(self._meta_model, example)

    @functools.cached_property
    def _units(self) -> Any:
        return follow_units(self._sketch)

    @functools.cached_property
    def _tensor_planner(self) -> TensorPlanner:
        return TensorPlanner(self._sketch, 1)

    @functools.cached_property
    def _context_planner(self) -> ContextPlanner:
        return ContextPlanner(self._sketch)
