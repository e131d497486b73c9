"""The faults that scripts are known to have, and the findings that name them."""

from dataclasses import dataclass, field

from parallelx.result import Check, Result, TrainStep
from parallelx.verdict.findings import Findings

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
_ORDER = (
    *("first weights", "rows", "outputs", "routing", "gradients", "gradient norm", "loss"),
    *("weights", "optimizer state", "replicas"),
)


@dataclass
class ScriptFindings(Findings):
    """The judge's findings, with the known faults that explain its failures."""

    # What was seen, under the name of the fault.
    diagnoses: dict[str, str] = field(default_factory=dict)
    # The failed checks that the diagnoses account for.
    explained: list[Check] = field(default_factory=list)
    steps: dict[int, TrainStep] = field(default_factory=dict)

    def add(self, check: Check, step: int | None = None, *, is_explained: bool = False) -> None:
        super().add(check, step)
        if is_explained:
            self.explained.append(check)

    def diagnose(self, fault: str, seen: str) -> None:
        """Record a known fault. If several steps show it, the first one's description is kept."""
        assert fault in FIXES
        self.diagnoses.setdefault(fault, seen)

    def fail(self, name: str, where: str, fault: str, seen: str, step: int | None = None) -> None:
        """Add a failed check that has no error to measure, together with its diagnosis."""
        self.add(Check(name, False, None, None, where, fault), step, is_explained=True)
        self.diagnose(fault, seen)

    def step(self, number: int) -> TrainStep:
        return self.steps.setdefault(number, TrainStep(number, None, None))

    def conclude(self, result: Result) -> None:
        """The reason for a failure is the diagnoses, and then the first failed check that they do not explain."""
        super().conclude(result)
        result.checks.sort(key=lambda check: _ORDER.index(check.name))
        result.steps = list(self.steps.values())
        found = [name for name in FIXES if name in self.diagnoses]
        result.output["diagnoses"] = [
            {"fault": name, "seen": self.diagnoses[name], "fix": FIXES[name]} for name in found
        ]
        if result.verdict == "fail":
            lines = [f"{name.capitalize()}: {self.diagnoses[name]}\nFix: {FIXES[name]}" for name in found]
            others = [check for check in self.comparisons if not check.passed and check not in self.explained]
            others.sort(key=lambda check: _ORDER.index(check.name))
            result.reason = "\n".join(lines + [check.failure() for check in others[:1]])
