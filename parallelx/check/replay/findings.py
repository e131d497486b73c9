"""What the replay has found so far, and the faults that it knows by name."""

import dataclasses
from dataclasses import dataclass, field

from parallelx.result import Check, Coverage, LayerError, Result, TrainStep
from parallelx.verify.training import over_steps

# Each fault's usual fix. One that is listed earlier is reported first, since it may be the cause of later ones.
FIXES = {
    "different first weights": "seed every rank alike before the model is built, or broadcast rank 0's weights.",
    "stale parameters": "list the parameters, and make the optimizer, after the model has been sharded.",
    "untied weights": "call model.tie_weights() after to_empty() or loading, and before sharding, and shard the two "
    "layers as one unit. If they are meant to part, set tie_word_embeddings=False.",
    "lost buffers": "compute them again after to_empty(); no checkpoint has them.",
    "tensor ranks with different rows": "give the sampler the rank and the size of the data axis, not of the world.",
    "gradients not synchronised": "call the wrapper and not its .module, end no_sync() before the last micro-batch's "
    "forward, and add no parameter after wrapping.",
    "same rows on every rank": "use a DistributedSampler, or pass the loader through accelerator.prepare.",
    "clipping by one rank's norm": "clip once, after the gradients are synchronised, with the engine's own function "
    "(under FSDP 1, model.clip_grad_norm_).",
    "clipping scaled gradients": "remove the loss scale first (scaler.unscale_), or train in bfloat16.",
    "clipping during accumulation": "clip only before the optimizer's step (with accelerate, under "
    "`if accelerator.sync_gradients`).",
    "micro-batches lost": "call backward for every micro-batch, and zero_grad only after the optimizer's step. Put "
    "a forward that is not meant to train under torch.no_grad().",
    "gradients not cleared": "call optimizer.zero_grad() after each step.",
    "scaled by the number of ranks": "DDP, FSDP and DeepSpeed average over the ranks, so neither sum nor divide again. "
    "Multiply by their number only a loss that is divided by all ranks' targets.",
    "scaled by the accumulation steps": "divide the loss by the accumulation steps exactly once; accelerate and "
    "DeepSpeed do so. Trainer does not for a model that takes **kwargs, even if its loss ignores num_items_in_batch: "
    "then set trainer.model_accepts_loss_kwargs = False. If a sum of losses is meant, pass --own-loss.",
    "scaled loss": "make the micro-batches' weights add up to one. If the factor is meant, pass --own-loss.",
    "router loss scaled": "divide the router's loss by the number of micro-batches on all ranks, or pass --own-loss.",
    "wrong weights on micro-batches": "weight each by its share of the targets (for a causal model, "
    "labels[..., 1:] != -100). If the weights are meant, pass --own-loss.",
    "different optimizer settings": "make the same optimizer, and step the scheduler, on every rank.",
    "mean of means": "multiply each micro-batch's loss by its share of the step's targets on all ranks, and by the "
    "number of ranks; Trainer does. To accept it as it is, pass --accept-mean-of-means.",
}
_ORDER = ("first weights", "rows", "outputs", "routing", "loss", "gradients", "gradient norm", "weights", "replicas")


@dataclass
class Findings:
    checks: list[Check] = field(default_factory=list)
    # What was seen, under the name of the fault.
    diagnoses: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    layers: list[LayerError] = field(default_factory=list)
    steps: dict[int, TrainStep] = field(default_factory=dict)
    coverage: Coverage = field(default_factory=Coverage)
    _explained: set[int] = field(default_factory=set)

    def add(self, check: Check, step: int | None = None, *, is_explained: bool = False) -> None:
        if step and not check.passed:
            check.detail = f"in step {step}" + (f", {check.detail}" if check.detail else "")
        self.checks.append(check)
        self._explained |= {id(check)} if is_explained else set()

    def diagnose(self, fault: str, seen: str) -> None:
        """Record a known fault. If several steps show it, the first one's description is kept."""
        assert fault in FIXES
        self.diagnoses.setdefault(fault, seen)

    def fail(self, name: str, where: str, fault: str, seen: str, step: int | None = None) -> None:
        """Add a failed check that has no error to measure, together with its diagnosis."""
        self.add(Check(name, False, None, None, where, fault), step, is_explained=True)
        self.diagnose(fault, seen)

    def note(self, note: str) -> None:
        self.notes += [note] if note not in self.notes else []

    def step(self, number: int) -> TrainStep:
        return self.steps.setdefault(number, TrainStep(number, None, None))

    def note_resolution(self, kind: str, limit: float) -> None:
        smallest = self.coverage.smallest_fault
        smallest[kind] = min(limit, smallest.get(kind) or limit)

    def conclude(self, result: Result) -> None:
        """Give `result` one check of each name, and a verdict if any of them failed."""
        named = ([check for check in self.checks if check.name == name] for name in _ORDER)
        result.checks = [over_steps(checks) for checks in named if checks]
        result.layers, result.steps, result.coverage = self.layers, list(self.steps.values()), self.coverage
        result.notes += self.notes + self.coverage.notes()
        found = [
            {"fault": name, "seen": self.diagnoses[name], "fix": FIXES[name]}
            for name in FIXES
            if name in self.diagnoses
        ]
        result.output["diagnoses"] = found
        if result.verdict == "pass":
            result.refuse_undecided(result.checks)
        others = [check for check in self.checks if not check.passed and id(check) not in self._explained]
        if not others and not found:
            return
        unexplained = dataclasses.replace(result, checks=others, reason=None)
        unexplained.conclude()
        lines = [f"{each['fault'].capitalize()}: {each['seen']}\nFix: {each['fix']}" for each in found]
        result.notes += [result.reason] if result.reason else []
        result.verdict, result.reason = "fail", "\n".join(filter(None, [*lines, unexplained.reason]))
