"""Before any weights load: what a job will need, whether it fits, and which layouts would."""

import collections
import dataclasses
import functools
import traceback
from pathlib import Path
from typing import Any

import psutil
import torch

from parallelx.backends.torch import TorchBackend
from parallelx.config.schema import Config, HardwareConfig, Layout
from parallelx.data.batch import batch_rows
from parallelx.errors import ConfigError, Unsupported, UserError
from parallelx.jobs.components import backend_of
from parallelx.jobs.handoff import Surveyed
from parallelx.jobs.job import Job
from parallelx.jobs.perf.estimating import layouts, totals
from parallelx.jobs.perf.estimating.memory import MemoryBudget, gigabytes
from parallelx.jobs.perf.estimating.speed import devices_per_node, rates_of
from parallelx.jobs.resolve import resolve_job
from parallelx.models.four_bit import model_bytes
from parallelx.models.structure import ExpertStack, most_positions
from parallelx.planning.plan import Plan
from parallelx.planning.plan_file import divided_block_share
from parallelx.result import Candidate, PredictedMemory
from parallelx.utils import progress
from parallelx.utils.environment import describe_environment

# A job is refused only if it would not fit even with a prediction this much too high.
_DOUBT = 0.15
# Tracing a model with fewer parameters than this would take a good part of its whole job.
_SMALL_MODEL_PARAMETERS = 2 * 10**6
# In search of a layout that fits, the devices are doubled until they can hold the weights, and a few times more.
_MOST_DOUBLINGS, _MOST_TRIES = 16, 4
# A log gets a line for each report of progress.
_LAYOUTS_BETWEEN_REPORTS = 25


def process_bytes() -> int:
    """This process's resident set, as an estimate of what a CPU rank starts with.

    Call it first thing in a phase, which is forked as the ranks are.
    """
    return psutil.Process().memory_info().rss


class Forecast:
    """Predicts a job's memory, refuses a job that cannot fit, and compares layouts.

    The job's own plan is not read, so a forecast may be made before that exists. `advises` is false for a layout that
    `parallel=auto` has chosen, as the search gives its own advice.
    """

    def __init__(
        self, job: Job, meta_model: Any, *, process_bytes: int, on_cluster: bool, advises: bool = True
    ) -> None:
        self._job, self._config, self._meta_model = job, job.config, meta_model
        self._backend = backend_of(job.config)
        self._is_torch_backend = isinstance(self._backend, TorchBackend)
        self._has_hardware = job.config.hardware != HardwareConfig()
        self._drafts = layouts.Drafts(meta_model, job.workload.example)
        self._estimator = layouts.Estimator(job, meta_model, process_bytes)
        self._parameters = sum(parameter.numel() for parameter in meta_model.parameters())
        self._weight_bytes = model_bytes(meta_model)
        self._advises = advises
        self.candidates = functools.cache(self._candidates)
        # Of the layout that was last predicted.
        self.step_seconds: float | None = None
        self.budget = MemoryBudget.of(job.config, job.device_type, on_cluster=on_cluster)

    def plan(self) -> Plan:
        """The job's plan. A dry run of a large model makes do with a draft."""
        config = self._config
        self._backend.refuse_missing_axes(config)
        is_large = self._parameters > layouts.LARGE_MODEL_PARAMETERS
        if config.dry_run and is_large and self._is_torch_backend and not config.parallel.plan:
            return self._drafts.plan(config.parallel)
        return self._backend.plan(config, self._meta_model, self._job.workload.example)

    def predict(self, plan: Plan) -> list[PredictedMemory]:
        """Predict the ranks' memory under `plan`.

        Empty where that would cost more than it is worth, or cannot be done.
        """
        config, layout = self._config, self._config.parallel
        if not (config.dry_run or config.device_memory_gb or self._has_hardware):
            is_clear = self.budget is None or self._weight_bytes < self.budget.nbytes / 8
            if self._parameters < _SMALL_MODEL_PARAMETERS or (is_clear and not self._is_torch_backend):
                return []
        try:
            estimate = self._estimator.estimate(layout, plan if self._is_torch_backend else self._drafts.plan(layout))
            self.step_seconds = estimate.seconds
            return estimate.memory
        except (Unsupported, UserError):
            return []
        except Exception:
            # A job that could run must not end for want of a prediction.
            if config.dry_run:
                raise
            traceback.print_exc()
            return []

    def predicted_speed(self) -> dict[str, float]:
        """Metrics for the layout that was last predicted, if the job names its hardware."""
        job, seconds = self._job, self.step_seconds
        if not (self._has_hardware and seconds):
            return {}
        metrics = {"predicted_step_seconds": seconds}
        if tokens := totals.step_tokens(job):
            metrics |= {"predicted_step_tokens": tokens, "predicted_tokens_per_second": tokens / seconds}
        peak = rates_of(job.config, job.device_type).peak_flops * job.config.parallel.world_size
        metrics["predicted_mfu"] = self._estimator.step_flops() / seconds / peak
        return metrics

    def module_outputs(self) -> dict[str, float]:
        """For each module, the bytes that it returns for one row."""
        return self._estimator.module_outputs()

    def findings(self, prediction: list[PredictedMemory]) -> list[str]:
        """The notes that a dry run reports about its prediction, such as whether the job fits."""
        backend = self._config.backend.name
        if not prediction:
            return [f"There is no prediction: only {backend} knows how it splits this model."]
        if self.budget is None:
            fit = "Set hardware or device_memory_gb to learn whether the job fits."
        else:
            needed = gigabytes(self.budget.needed(prediction))
            fit = self._shortage(prediction) or f"The job needs about {needed} and fits in {self.budget}."
        notes = list(self._estimator.notes)
        if not self._is_torch_backend:
            notes.append(f"The prediction is for the torch backend's split; {backend} may need more or less.")
        ids = self._job.workload.example.get("input_ids")
        longest = self._config.sequence_length(most_positions(self._meta_model))
        if self._config.task.traits.streams_data and ids is not None and ids.shape[1] < longest:
            notes.append(
                f"The prediction is for the first batch, with rows of {ids.shape[1]} tokens. Later ones may have "
                f"{longest}; for that case, repeat the dry run on data=synthetic with task.seq_len={longest}."
            )
        return [*notes, fit]

    def refuse_if_too_large(self, prediction: list[PredictedMemory]) -> None:
        if not prediction or self.budget is None:
            return
        # Of another engine's memory, only the weights are certain.
        certain = [dataclasses.replace(group, peak_bytes=group.weights_bytes, process_bytes=0) for group in prediction]
        if self.budget.needed(prediction if self._is_torch_backend else certain) * (1 - _DOUBT) > self.budget.nbytes:
            raise Unsupported(f"{self._shortage(prediction)} To run it anyway, raise device_memory_gb.")

    def fits_in_dtype(self, prediction: list[PredictedMemory], dtype: str) -> bool:
        """Whether the ranks could surely run the job again in this wider dtype.

        A job without a prediction is judged by its weights, as if no rank's were split.
        """
        job, size = self._job, getattr(torch, dtype).itemsize
        if self.budget is None:
            return True
        if not prediction:
            return self._parameters * size * (6 if job.trains else 2) <= self.budget.nbytes

        def widened(group: PredictedMemory) -> PredictedMemory:
            state = group.weights_bytes + group.gradients_bytes + group.optimizer_bytes
            working = max(0, group.peak_bytes - group.process_bytes - state)
            wider = state * size // job.weight_dtype.itemsize + working * size // job.dtype.itemsize
            return dataclasses.replace(group, peak_bytes=group.process_bytes + wider)

        return self.budget.needed(list(map(widened, prediction))) * (1 + _DOUBT) <= self.budget.nbytes

    def _shortage(self, prediction: list[PredictedMemory]) -> str | None:
        """If the job does not fit: by how much, and what would."""
        if self.budget is None or (needed := self.budget.needed(prediction)) <= self.budget.nbytes:
            return None
        shortage = f"The job needs about {gigabytes(needed)} and does not fit in {self.budget}."
        return f"{shortage} {self.advice(self._config.parallel.world_size)}" if self._advises else shortage

    def advice(self, devices: int) -> str:
        """A sentence that names the first choice of `parallel=auto` on `devices`, or on the fewest doublings."""
        assert self.budget is not None
        progress.report("looking for a layout that fits")
        budget, tries = self.budget, []
        if budget.count:
            # Ranks that share a memory each bring copies, so fewer of them may fit where more do not.
            tries = [(count, budget) for count in dict.fromkeys([devices, budget.count])]
        apart = dataclasses.replace(budget, count=None)
        tries += [(devices * 2**doublings, apart) for doublings in range(_MOST_DOUBLINGS + 1)]
        least = float(self._weight_bytes)
        if self._job.trains and not self._job.frozen:
            # Full training also holds a gradient and the optimizer's state for each weight.
            least *= 2 + self._estimator.state_ratio
        plausible = [(count, each) for count, each in tries if (each.count or count) * each.nbytes >= least]
        for count, each in plausible[:_MOST_TRIES]:
            if best := next((found for found in self.candidates(count, each) if found.status == "fits"), None):
                is_at_hand = each.count or (count == devices and not budget.count)
                place = "" if is_at_hand else f" on {count} devices with that much memory each"
                return f"The layout {best.name} would fit{place}: {self._overrides_for(best)}."
        smaller = "adapter=lora" if self._job.trains and not self._job.frozen else "a 16-bit dtype"
        return f"No layout was found that fits. Try {smaller}, or a lower task.batch_size or task.seq_len."

    def _overrides_for(self, candidate: Candidate) -> str:
        """What to add to the job's command for `candidate`. It also undoes the rest of the job's own layout."""
        own = self._config.parallel.model_dump(
            include={*layouts.SEARCHED, "stage_layers", "plan"}, exclude_defaults=True
        )
        defaults = Layout().model_dump(include=own.keys() - candidate.layout.keys())
        undone = {key: "null" if value is None else value for key, value in defaults.items()}
        return dataclasses.replace(candidate, layout=candidate.layout | undone).overrides

    def _candidates(self, devices: int, budget: MemoryBudget | None) -> list[Candidate]:
        """Every layout of `devices`: first those that fit, fastest first; then those that do not; then the invalid."""
        job = self._job
        ids = job.workload.batches[0].get("input_ids") if job.workload.batches else None
        positions = 0 if ids is None or self._config.compile.name != "none" else ids.shape[1]
        stacks = (module for module in self._meta_model.modules() if ExpertStack.of(module))
        experts = min((getattr(stack, "num_experts", 1) for stack in stacks), default=1)
        found = layouts.layouts_of(
            devices, self._config.parallel, trains=job.trains, positions=positions, experts=experts
        )
        # A tensor split exchanges activations in every layer, which no link between nodes keeps up with.
        widest = devices_per_node(self._config, job.device_type)
        if self._config.parallel.auto:
            widest = max(widest, self._config.parallel.tensor)

        def order(candidate: Candidate) -> tuple:
            cost = candidate.estimated_seconds if candidate.status == "fits" else candidate.predicted_peak_bytes or 0
            return ("fits", "too large", "invalid").index(candidate.status), cost

        possible, candidates = [layout for layout in found if layout.tensor <= widest], []
        for done, layout in enumerate(possible):
            if done % _LAYOUTS_BETWEEN_REPORTS == 0:
                progress.report(f"comparing layouts of {devices} devices: {done} of {len(possible)}")
            candidates.append(self._candidate(layout, budget))
        return sorted(candidates, key=order)

    def _candidate(self, layout: Layout, budget: MemoryBudget | None) -> Candidate:
        progress.report()
        candidate = Candidate(layout.name, layouts.chosen_keys(layout), "invalid")
        try:
            if not self._is_torch_backend:
                config = self._config.model_copy(update={"parallel": layout})
                self._backend.refuse_missing_axes(config)
                self._backend.plan(config, self._meta_model, self._job.workload.example)
            plan = self._drafts.plan(layout)
        except (Unsupported, UserError) as refusal:
            candidate.reason = str(refusal)
            return candidate

        task = self._config.task
        if self._job.trains:
            rows = batch_rows(self._job.workload.example)
            best = layouts.best_settings(layout, task, rows, self._estimator.for_layout(layout, plan), budget)
        else:
            best = self._estimator.estimate(layout, plan)
        if best.config.parallel.microbatches != layout.microbatches:
            candidate.layout["microbatches"] = best.config.parallel.microbatches
        candidate.status = "fits" if best.fits(budget) else "too large"
        candidate.task = {key: value for key, value in best.config.task if value != getattr(task, key)}
        candidate.predicted_peak_bytes = max(group.peak_bytes for group in best.memory)
        candidate.estimated_seconds = best.seconds
        return candidate


_SHARDED = ("nothing is", "optimizer state is", "weights, gradients and optimizer state are")
_SPLITS = {
    "paired": "column/row-parallel pairs",
    "experts": "expert layers",
    "gathered": "layers with a gathered output",
    "embedding": "embeddings",
}


def outline(job: Job, meta_model: Any) -> list[str]:
    layout, plan = job.config.parallel, job.plan
    devices = f"{layout.world_size} {job.device_type} {'rank' if layout.world_size == 1 else 'ranks'}"
    batch = " x ".join(map(str, next(iter(job.workload.example.values())).shape))
    lines = [f"{type(meta_model).__name__}, {meta_model.num_parameters():,} parameters, batch {batch}, on {devices}"]
    if layout.data > 1:
        lines.append(f"data {layout.data}: ZeRO {layout.zero}, {_SHARDED[min(layout.zero, 2)]} sharded")
    if plan.context:
        lines.append(
            f"context {layout.context}: blocks with a sharded sequence {divided_block_share(plan.context):.0%}"
        )
        if layout.data == 1 and layout.zero:
            lines[-1] += f", ZeRO {layout.zero}"
    if plan.expert:
        lines.append(f"expert {layout.expert}: expert layers {len(plan.expert.stacks)}")
    if plan.tensor:
        counts = collections.Counter(split.kind for split in plan.tensor.splits for _ in split.scopes)
        kinds = ", ".join(f"{_SPLITS[kind]} {count}" for kind, count in counts.items())
        whole = sum(map(len, plan.tensor.replicated.values()))
        lines.append(f"tensor {layout.tensor}: {kinds}, replicated matrices {whole}")
        if layout.sequence:
            lines[-1] += ", sequence parallel"
    if plan.pipeline:
        layers = ", ".join(str(stage.blocks) for stage in plan.pipeline.stages)
        lines.append(f"pipeline {layout.pipeline}: {layout.schedule}, layers in each stage {layers}")
    return lines


def survey(config: Config, folder: Path, scratch: Path, on_cluster: bool) -> Surveyed:
    """Estimate every layout of `parallel.devices`, or of fewer devices if the model can take none of those."""
    baseline = process_bytes()
    job, meta_model = resolve_job(config, folder, scratch, notes=[])
    forecast = Forecast(job, meta_model, process_bytes=baseline, on_cluster=on_cluster)
    devices = config.parallel.devices or 1
    candidates = forecast.candidates(devices, forecast.budget)
    notes, shortage = [], None
    if not candidates:
        raise ConfigError([f"No layout of {devices} devices has the sizes and ZeRO stage that are set. Drop them."])
    # A prime number of devices, say, may suit none of the model's axes.
    while candidates[0].status == "invalid" and devices > 1:
        if not (fewer := forecast.candidates(devices - 1, forecast.budget)):
            break
        devices, candidates = devices - 1, fewer + candidates
        notes = [f"The model has no valid layout of {config.parallel.devices} devices, so {devices} are used."]
    if candidates[0].status == "too large" and forecast.budget:
        shortage = f"No layout of {devices} devices fits in {forecast.budget}. {forecast.advice(devices)}"
    modules = [] if config.model.trust_remote_code else [job.model.model_class.__module__]
    return Surveyed(job.config, candidates, describe_environment(job.device_type), notes, shortage, modules)
