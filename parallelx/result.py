"""The record of one job, stored as result.json."""

import functools
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args

from parallelx.errors import NotPassed, Unsupported, UserError
from parallelx.utils.files import write_atomically

FORMAT = 1
FILE_NAME, TIMELINE_NAME = "result.json", "timeline.json.gz"
# The note of a job whose timing was disturbed. Earlier releases left `timing_valid` true beside it.
DISTURBED = "Other programs took the cores during timing"
# How a check's `detail` says that its `where` is a module.
LOCATED = "the first module whose output differs"

_SAMPLED = {
    "positions": "single layers' outputs at {:.1%} of the tokens",
    "branches": "the blocks' attention and MLP outputs at {:.1%} of the tokens",
    "blocks": "the outputs of {:.0%} of the blocks at all tokens, and the others' at the sampled ones",
    "logits": "the logits as random sums, to {:.1%} of their size",
}

Verdict = Literal["pass", "partial", "fail", "unsupported", "error", "unverified"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)


@dataclass
class Check:
    """One comparison. `error` is None when it is not a finite number; `where` is the first thing that differs."""

    name: str
    passed: bool
    error: float | None
    limit: float | None
    where: str | None = None
    detail: str | None = None
    # False if it passed under a limit so wide that a wrong result could have too.
    decided: bool = True
    # The training step that it is about, if it is about one.
    step: int | None = None
    # Set if a forward differs: `where` is then one of the model's outputs, or the first module that is wrong.
    where_kind: Literal["output", "module"] | None = None

    def failure(self) -> str:
        """A sentence that says how it failed."""
        size = f" (error {self.error:.2g}, tolerance {self.limit:.2g})" if self.error is not None and self.limit else ""
        ending = f": {self.detail}." if self.detail else "."
        return f"The check of {self.name} failed{size} at {self.where}{ending}"


def why_undecided(name: str) -> str:
    """The reason for a check of this name that passed under a tolerance too wide to decide."""
    return (
        f"In this dtype, the unsplit model's own rounding error in the {name} is so large that a comparison proves "
        "nothing. Use a wider dtype."
    )


def worst_of(checks: list[Check]) -> Check:
    """The first check that failed, or else the one nearest to its limit. It has decided if all of them have."""
    failed = next((check for check in checks if not check.passed), None)
    undecided = next((check for check in checks if not check.decided), None)
    return failed or undecided or max(checks, key=lambda check: (check.error or 0) / (check.limit or 1))


def worst_of_each_name(checks: list[Check]) -> list[Check]:
    """A step that is too noisy to decide counts only if no other step decided."""
    worst = []
    for name in dict.fromkeys(check.name for check in checks):
        own = [check for check in checks if check.name == name]
        worst.append(worst_of([each for each in own if each.decided or not each.passed or each.step is None] or own))
    return worst


@dataclass
class Coverage:
    """What the checks reached, and what they could not have seen."""

    # Parameters that no operation read; and those, or experts within them, whose gradient was zero in every replay.
    never_ran: list[str] = field(default_factory=list)
    no_gradient: list[str] = field(default_factory=list)
    # Parameters whose gradient is too noisy at the job's dtype to be judged.
    too_noisy: list[str] = field(default_factory=list)
    replayed_modules: int = 0
    replayed_steps: list[int] = field(default_factory=list)
    # For outputs, modules, gradients and updates: the relative error that would have failed anywhere among them.
    smallest_fault: dict[str, float | None] = field(default_factory=dict)
    # For each kind in `_SAMPLED` that was not compared whole: the share that was.
    sampled: dict[str, float] = field(default_factory=dict)

    def notes(self) -> list[str]:
        """A sentence for each kind of parameter that the checks say nothing about, and one on what was sampled."""
        idle = [name for name in self.no_gradient if name not in self.never_ran]
        kinds = (
            (self.never_ran, "never ran on these inputs"),
            (idle, "got no gradient"),
            (self.too_noisy, "had gradients with too much rounding error to compare in this dtype"),
        )
        notes = []
        for names, what in kinds:
            if names:
                noun = "parameters" if len(names) > 1 else "parameter"
                notes.append(f"{len(names)} {noun} {what}, such as {names[0]}; see `coverage` in {FILE_NAME}.")
        if shares := [words.format(self.sampled[kind]) for kind, words in _SAMPLED.items() if kind in self.sampled]:
            notes.append(f"To save disk and time, some values of each row were sampled: {'; '.join(shares)}.")
        return notes


@dataclass
class LayerError:
    """How far one module's output, or one parameter's gradient, is from the reference's."""

    name: str
    error: float | None
    limit: float | None


@dataclass
class RankUsage:
    rank: int
    device: str
    parameter_bytes: int
    peak_memory_bytes: int
    optimizer_bytes: int = 0
    # The model of the GPU or processor, and what carried the rank's traffic: nccl, shared memory or gloo.
    device_name: str | None = None
    transport: str | None = None


@dataclass
class PredictedMemory:
    """The memory of each of `ranks` alike ranks. The parts peak at different times, so their sum can exceed it."""

    first_rank: int
    ranks: int
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    cache_bytes: int
    # Gathered weights, gradients on their way to being summed, and what collectives send and receive.
    buffers_bytes: int
    # On CPU, the interpreter and its libraries.
    process_bytes: int
    peak_bytes: int


@dataclass
class Candidate:
    """A layout that `parallel=auto` considered. `status` becomes a verdict once the layout has been checked."""

    name: str
    # Its keys under `parallel`.
    layout: dict[str, Any]
    status: str
    predicted_peak_bytes: int | None = None
    estimated_seconds: float | None = None
    measured_seconds: float | None = None
    reason: str | None = None
    # The keys under `task` that the search has changed.
    task: dict[str, Any] = field(default_factory=dict)

    @property
    def overrides(self) -> str:
        sections = {"parallel": self.layout, "task": self.task}
        return " ".join(f"{name}.{key}={value}" for name, keys in sections.items() for key, value in keys.items())


@dataclass
class TrainStep:
    step: int
    loss: float | None
    grad_norm: float | None
    tokens_per_second: float | None = None
    reference_loss: float | None = None
    reference_grad_norm: float | None = None
    reference_tokens_per_second: float | None = None
    # Of a fine-tuning run. The evaluation, if there was one, followed the step.
    learning_rate: float | None = None
    eval_loss: float | None = None
    # Under DPO: the mean of the chosen answer's reward less the rejected one's, and how often it is ahead.
    reward_margin: float | None = None
    reward_accuracy: float | None = None
    eval_reward_margin: float | None = None
    eval_reward_accuracy: float | None = None


@dataclass
class Verification:
    """One replay during a fine-tuning run: the steps that it covered, its checks, and how long it held the run up."""

    steps: list[int]
    checks: list[Check]
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def decided(self) -> bool:
        return bool(self.checks) and all(check.decided for check in self.checks)


@dataclass
class Stepped:
    """What a fine-tuning run reports after each step. Step 0 has only the evaluation before training."""

    step: TrainStep
    total_steps: int
    verification: Verification | None = None
    # How long the step itself took, and its tokens and rows.
    seconds: float = 0.0
    tokens: int = 0
    rows: int = 0


@dataclass
class RankProfile:
    """The seconds of one rank's profiled step. They add up to the step's."""

    rank: int
    stage: int
    products: float = 0.0
    operators: float = 0.0
    collectives: float = 0.0
    waiting: float = 0.0
    optimizer: float = 0.0
    python: float = 0.0

    PARTS: ClassVar = ("products", "operators", "collectives", "waiting", "optimizer", "python")

    @property
    def working(self) -> float:
        return self.products + self.operators + self.optimizer + self.python


@dataclass
class StageSpan:
    """A pipeline stage's `forward`, `backward` or `weights` (their gradients) for one micro-batch, in seconds."""

    rank: int
    kind: str
    stage: int
    microbatch: int
    start: float
    seconds: float


@dataclass
class Profile:
    """Where the time of one step went."""

    seconds: float
    ranks: list[RankProfile]
    spans: list[StageSpan]
    largest_loss: str


@dataclass
class Result:
    """What a job found. docs/results.md describes every field."""

    verdict: Verdict
    reason: str | None = None
    checks: list[Check] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    ranks: list[RankUsage] = field(default_factory=list)
    output: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    layers: list[LayerError] = field(default_factory=list)
    steps: list[TrainStep] = field(default_factory=list)
    prediction: list[PredictedMemory] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)
    traceback: str | None = None
    # Equal for jobs that ran the same model, task, inputs and dtype, whose speeds can be compared.
    work: str | None = None
    coverage: Coverage = field(default_factory=Coverage)
    verifications: list[Verification] = field(default_factory=list)
    profile: Profile | None = None
    # For each class of matmul on a CPU, the kernel that rank 0 chose.
    kernels: dict[str, str] = field(default_factory=dict)
    # Of a job on the command line: the arguments that run it alone, and the direction of its sweeper, if that has one.
    command: list[str] = field(default_factory=list)
    direction: Literal["minimize", "maximize"] | None = None
    # Where the record lies. Not stored, so that a result folder can be moved.
    folder: Path | None = field(default=None, compare=False)

    @property
    def succeeded(self) -> bool:
        return self.verdict in ("pass", "unverified")

    def raise_unless_passed(self) -> "Result":
        if self.verdict != "pass":
            raise NotPassed(f"The verdict is {self.verdict}. {self.reason}")
        return self

    def succeed(self, *, verified: bool) -> None:
        """Record that the job ran to its end. `conclude` may still turn the verdict to `fail`."""
        self.verdict = "pass" if verified else "unverified"
        self.reason = None if verified else "The checks were turned off with verify=false."

    def end_with(self, error: Exception) -> None:
        """Record that `error` has ended the job. A worker's brings its traceback."""
        self.verdict = "unsupported" if isinstance(error, Unsupported) else "error"
        self.reason, self.traceback = str(error), getattr(error, "traceback", None)

    def refuse_undecided(self, checks: list[Check]) -> None:
        """Make the verdict `error` if one of `checks` passed only because its limit was too wide to decide."""
        if undecided := next((check for check in checks if check.passed and not check.decided), None):
            self.verdict, self.reason = "error", why_undecided(undecided.name)

    def conclude(self) -> None:
        """Let a check that failed decide the verdict, whatever went wrong afterwards."""
        failed = next((check for check in self.checks if not check.passed), None)
        if failed and self.verdict != "fail":
            if self.reason:
                self.notes.append(self.reason)
            self.verdict, self.reason = "fail", failed.failure()

    def to_dict(self) -> dict[str, Any]:
        """As it is stored. JSON has no NaN or infinity, so they become None."""
        record = {"format": FORMAT, **asdict(self)}
        del record["folder"]
        return json.loads(json.dumps(record), parse_constant=lambda _: None)

    def save(self, folder: Path) -> None:
        write_atomically(folder / FILE_NAME, json.dumps(self.to_dict(), indent=2) + "\n")
        self.folder = folder

    @classmethod
    def load(cls, path: Path | str) -> "Result":
        """Read a result.json, or the one in a folder."""
        # `check` makes results in a Python that may have no pydantic.
        from pydantic import ValidationError

        path = Path(path)
        if path.is_dir():
            path /= FILE_NAME
        try:
            record = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise UserError(f"{path} cannot be read ({error}). Run that job again, or remove the file.") from error
        if not isinstance(record, dict) or not isinstance(record.get("format"), int):
            raise UserError(f"{path} is not a parallelx result: it has no format number.")
        if record["format"] > FORMAT:
            raise UserError(f"{path} has format {record['format']}, from a later release. Upgrade parallelx.")
        try:
            return _validator().validate_python({**record, "folder": path.parent})
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise UserError(f"{path} is damaged ({place}: {first['msg']}). Run that job again.") from error


@functools.cache
def _validator() -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(Result)
