"""Every config key, with its type and default. The files in conf/ hold only what differs from these."""

import math
import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from parallelx.config.axes import AXES, MESH_AXES
from parallelx.errors import UserError

Dtype = Literal["float32", "bfloat16", "float16", "float64"]
Schedule = Literal["gpipe", "1f1b", "interleaved", "zbv"]
Count = Annotated[int, Field(ge=1, strict=True)]
CountOrZero = Annotated[int, Field(ge=0, strict=True)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Section(BaseModel):
    """The base of every config section. Unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=(), coerce_numbers_to_str=True)


class Shape(Section):
    """The size of a batch."""

    batch_size: Count | None = None
    seq_len: Count | None = None


class ModelConfig(Section):
    """Which model to run, and where its config and weights come from."""

    name: str = "auto"
    name_or_path: str | None = None
    revision: str | None = None
    weights: Literal["pretrained", "random"] = "pretrained"
    size: Literal["full", "tiny"] = "full"
    # A transformers class name. The default is the one that the checkpoint's config names.
    architecture: str | None = None
    # A preset's transformers config, so that random weights need no hub.
    dimensions: dict[str, Any] = {}
    config: dict[str, Any] = {}
    random_if_unavailable: bool = False
    unsupported_dtypes: list[Dtype] = []
    benchmark: Shape = Shape()
    trust_remote_code: bool = False
    allow_pickle: bool = False


class Layout(Section):
    """How many ways each axis of the device mesh splits, and how."""

    data: Count = 1
    tensor: Count = 1
    pipeline: Count = 1
    context: Count = 1
    # Experts are spread over this many of the data and context ranks.
    expert: Count = 1
    # Between the tensor splits, each tensor rank keeps a part of the sequence.
    sequence: bool = False
    # Compute the model's cross-entropy in chunks, without ever holding the logits.
    chunked_loss: bool = True
    zero: Annotated[int, Field(ge=0, le=3, strict=True)] = 0
    # Under ZeRO 2 or 3, the data ranks hold this many copies of the weights, each sharded over its own ranks (HSDP).
    replicas: Count = 1
    microbatches: Count | None = None
    schedule: Schedule = "1f1b"
    stage_layers: list[Count] | None = None
    # A tensor plan in YAML, as saved beside a result, to prove and use instead of a derived one.
    plan: str | None = None
    auto: bool = False
    devices: Count | None = None
    # How many of the most promising layouts `auto` times.
    candidates: Count = 4

    @model_validator(mode="after")
    def _with_ranks_for_the_experts(self) -> Self:
        """Without a data axis of its own, a layout gets the smallest that its experts can be spread over."""
        if self.data == 1 and self._least_data > 1 and not self.auto:
            self.data = self._least_data
        return self

    @classmethod
    def from_name(cls, name: str) -> "Layout":
        """The layout whose `name` this is, with its parts in any order."""
        keys = {axis.label: axis.name for axis in AXES} | {"fsdp": "data", "zero": "zero", "replicas": "replicas"}
        words = [] if name == "single" else name.split("_")
        parts = [re.fullmatch(rf"({'|'.join(keys)})(\d+)", word) for word in words]
        values = {keys[part[1]]: int(part[2]) for part in parts if part} | ({"sequence": True} if "sp" in words else {})
        if len(values) < len(parts):
            raise UserError(f"{name!r} is not a layout. Join axes, each once, as in 'dp2_tp2_pp2', or pass a Layout.")
        return cls.model_validate({"zero": 3 if "fsdp" in name else 0} | values)

    @property
    def sizes(self) -> dict[str, int]:
        """The number of ranks along each axis of the mesh."""
        return {axis.name: getattr(self, axis.name) for axis in MESH_AXES}

    @property
    def world_size(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def token_ranks(self) -> int:
        """The data and context ranks. They work on different tokens with the same weights, which ZeRO shards."""
        return self.data * self.context

    @property
    def shards(self) -> int:
        """The number of data and context ranks in each replica."""
        return self.token_ranks // self.replicas

    @property
    def shards_weights(self) -> bool:
        return self.zero >= 2 and self.shards > 1

    @property
    def replicas_trouble(self) -> str | None:
        """Why the layout cannot have its `replicas`, if it cannot."""
        if self.replicas > 1 and self.zero < 2:
            return f"parallel.replicas={self.replicas} is for sharded weights. Set parallel.zero to 2 or 3, or drop it."
        if self.replicas > 1 and (self.token_ranks % self.replicas or self.shards < 2):
            return (
                f"parallel.data={self.data} ranks cannot form {self.replicas} equal replicas of two or more shards. "
                "parallel.data counts the ranks of all replicas: raise it to a multiple, or lower parallel.replicas."
            )
        return None

    @property
    def trouble(self) -> str | None:
        """Why its keys do not go together, if they do not."""
        if self.sequence and self.tensor == 1:
            return (
                "parallel.sequence divides the sequence among tensor ranks. Set parallel.tensor, or parallel.context."
            )
        if self.shards % self.expert and not self.replicas_trouble:
            ranks = f"{self.shards} data and context ranks{' of a replica' * (self.replicas > 1)}"
            return f"parallel.expert={self.expert} does not divide the {ranks}. Make parallel.data a multiple of it."
        return self.replicas_trouble

    @property
    def fault_factors(self) -> tuple[int, ...]:
        """The sizes by which a wrong result is often scaled, the tensor axis first."""
        return self.tensor, self.data, self.pipeline, self.context, self.expert, self.world_size

    @property
    def _least_data(self) -> int:
        return self.expert // math.gcd(self.expert, self.context)

    @property
    def stages(self) -> int:
        """Pipeline stages in all: the looping schedules put two on each rank."""
        return self.pipeline * (2 if self.pipeline > 1 and self.schedule in ("interleaved", "zbv") else 1)

    @property
    def name(self) -> str:
        """A short label such as `dp2_tp2`."""
        parts = {axis.name: f"{axis.label}{size}" for axis in AXES if (size := getattr(self, axis.name)) > 1}
        if self.zero == 3 and "data" in parts:
            parts["data"] = f"fsdp{self.data}" + (f"_replicas{self.replicas}" if self.replicas > 1 else "")
        elif self.zero and (sharded := next((name for name in ("data", "context") if name in parts), None)):
            parts[sharded] += f"_zero{self.zero}" + (f"_replicas{self.replicas}" if self.replicas > 1 else "")
        elif self.data == self._least_data:
            parts.pop("data", None)
        if self.sequence and "tensor" in parts:
            parts["tensor"] += "_sp"
        return "auto" if self.auto else "_".join(parts.values()) or "single"


class BackendConfig(Section):
    """Which backend runs the job. Keys other than `name` are the arguments of `hydra.utils.instantiate`."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)

    name: str = "custom"
    target: str = Field(default="parallelx.backends.torch.TorchBackend", alias="_target_")


class CompileConfig(Section):
    """Whether and how `torch.compile` is applied."""

    name: Literal["none", "inductor", "aot_eager", "cudagraphs"] = "none"
    # One of inductor's modes, such as max-autotune.
    mode: str | None = None
    # Compile the model's forward as a whole, and not block by block.
    whole: bool = False
    # Also require torch.allclose to the plain model, with this rtol and atol.
    closeness: Positive | None = None
    # Seconds for which one compilation counts as progress.
    timeout: Positive = 1800


# The keys under `task` that only finetune reads.
FINETUNE_KEYS = {"epochs", "warmup_steps", "lr_schedule", "eval_every", "save_every", "keep", "verify_every"}


class TaskConfig(Section):
    """What the job does with the model. All tasks share these keys, so that a sweep over tasks can set any."""

    model_config = ConfigDict(serialize_by_alias=True)

    name: str = "auto"
    target: str | None = Field(default=None, alias="_target_")
    batch_size: Count | None = None
    seq_len: Count | None = None

    prompts: Annotated[
        list[Annotated[str, Field(min_length=1)]],
        Field(min_length=1),
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ] = ["Hello, I'm a language model,"]
    max_new_tokens: Count = 20
    # Prompt and new tokens together; when set it replaces max_new_tokens.
    max_length: Count | None = None
    cache: Literal["dynamic", "static"] = "dynamic"
    sample: bool = False
    temperature: Positive = 1.0
    top_k: CountOrZero = 50
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0

    # Only finetune can do without it, and then runs `epochs`.
    steps: Count | None = 3
    accumulate: Count = 1
    clip: Annotated[float, Field(ge=0)] | None = 1.0
    lr: Positive = 1e-4
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    activation_checkpointing: bool = False
    dropout: bool = False
    save: bool = False
    resume: str | None = None

    epochs: Positive | None = None
    warmup_steps: CountOrZero = 0
    lr_schedule: Literal["constant", "linear", "cosine", "inverse_sqrt"] = "constant"
    eval_every: CountOrZero | None = None
    save_every: CountOrZero | None = 500
    keep: Count = 3
    verify_every: CountOrZero | None = 1000

    # Settings of a task from outside this package.
    options: dict[str, Any] = {}


class OptimizerConfig(Section):
    """What finetune steps with. Keys other than `name` are the arguments of `hydra.utils.instantiate`."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)

    name: str = "adamw"
    target: str = Field(default="torch.optim.AdamW", alias="_target_")


class AdapterConfig(Section):
    """The LoRA adapter that the model gets, if any."""

    name: Literal["none", "lora"] = "none"
    r: Count = 8
    alpha: Positive = 16
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    # The names of layers, a regular expression for their paths, or all-linear.
    targets: Annotated[list[str], Field(min_length=1)] | str = "all-linear"
    # Save the model with the adapter merged into its weights.
    merge: bool = False
    # A saved adapter to start from: a folder or a hub id. It brings its own r, alpha, dropout and targets.
    path: str | None = None


class DataConfig(Section):
    """Where the inputs come from."""

    name: Literal["synthetic", "text", "prompts", "chat", "dataset"] = "synthetic"
    # A file, a folder or a hub id; for the last, one of its configurations.
    path: str | None = None
    subset: str | None = None
    split: str = "train"
    # That of text files which are not in UTF-8, -16 or -32.
    encoding: str | None = None

    # The columns of the text, of a second text, and of the class.
    field: str = "text"
    pair: str | None = None
    label: str | None = "label"
    # The classes, in the order of their ids. The default is those in the data.
    labels: Annotated[list[str], Field(min_length=2)] | None = None
    # A Jinja file, in place of the tokenizer's template.
    chat_template: str | None = None
    # Arguments for loading the tokenizer, such as Whisper's language.
    tokenizer: dict[str, Any] = {}

    # The default is to shuffle for finetune alone.
    shuffle: bool | None = None
    shuffle_mb: Positive = 32
    pack: bool = False

    eval_path: str | None = None
    eval_split: str | None = None
    eval_rows: Count | None = None

    @property
    def has_source(self) -> bool:
        """Whether the rows are read from `path`."""
        return self.name in ("text", "chat", "dataset")

    @property
    def has_evaluation(self) -> bool:
        return bool(self.eval_path or self.eval_split)


class MeasureConfig(Section):
    """How the job is timed."""

    warmup: CountOrZero = 1
    # 0 turns measurement off.
    repeats: CountOrZero = 3
    # Time the plain model too, for the speed-up.
    baseline: bool = True
    # One device's peak FLOP/s, for utilisation. The default is a measured matrix multiplication.
    peak_flops: Positive | None = None


class HardwareConfig(Section):
    """A cluster to predict for. Rates are one device's, and a link's in one direction."""

    # `none` describes nothing, and `measured` times this machine's CPU.
    name: str = "none"
    device: Literal["cpu", "cuda"] = "cuda"
    memory_gb: Positive | None = None
    # What the CUDA context, NCCL and the allocator's fragments take of that.
    reserved_gb: Annotated[float, Field(ge=0)] = 3
    # The data sheet's dense TFLOP/s in 16 bits, and in float32.
    tflops: Positive | None = None
    float32_tflops: Positive | None = None
    memory_gb_per_s: Positive | None = None
    devices_per_node: Count = 8
    # Between two devices of one node, and of two nodes.
    intra_node_gb_per_s: Positive | None = None
    inter_node_gb_per_s: Positive | None = None
    # The shares of the FLOP/s, and of each bandwidth, that real work reaches.
    product_efficiency: Annotated[float, Field(gt=0, le=1)] = 0.65
    bandwidth_efficiency: Annotated[float, Field(gt=0, le=1)] = 0.8
    # Microseconds for the host to start an operator, and for one hop of a collective.
    operator_us: Positive = 10
    latency_us: Positive = 5

    RATES: ClassVar = ("tflops", "float32_tflops", "memory_gb_per_s", "intra_node_gb_per_s", "inter_node_gb_per_s")

    @property
    def is_described(self) -> bool:
        return self.name != "measured" and self != HardwareConfig()


class WandbConfig(Section):
    """Where results are logged in Weights & Biases."""

    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: str = "parallelx"
    entity: str | None = None
    group: str | None = None
    tags: list[str] = []


class SweepConfig(Section):
    """What a multirun does after a failed job or an interruption."""

    fail_fast: bool = False
    resume: bool = True


class Config(Section):
    """The whole config of one job."""

    model: ModelConfig = ModelConfig()
    parallel: Layout = Layout()
    backend: BackendConfig = BackendConfig()
    compile: CompileConfig = CompileConfig()
    task: TaskConfig = TaskConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    adapter: AdapterConfig = AdapterConfig()
    data: DataConfig = DataConfig()
    measure: MeasureConfig = MeasureConfig()
    hardware: HardwareConfig = HardwareConfig()
    wandb: WandbConfig = WandbConfig()
    sweep: SweepConfig = SweepConfig()

    dtype: Dtype = "float32"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    tf32: bool = False
    shared_memory: bool = True
    fastest_kernels: bool = True
    profile: bool = False
    patch: str | None = None
    verify: bool = True
    # What the reference may use. The default is the memory that is free.
    reference_memory_gb: Positive | None = None
    # Each device's memory, for refusing a job and for choosing a layout. The default is what this machine has.
    device_memory_gb: Positive | None = None
    save_tensors: bool = False
    dry_run: bool = False
    timeout: Positive = 600
    seed: Annotated[int, Field(ge=0, lt=2**32, strict=True)] = 0

    @property
    def is_finetune(self) -> bool:
        return self.task.name == "finetune"

    @property
    def has_adapter(self) -> bool:
        return self.adapter.name != "none"

    @property
    def saves_model(self) -> bool:
        return self.is_finetune or self.task.save or self.task.name == "checkpoint"

    def as_training(self, steps: int) -> "Config":
        """A few steps of task=train on this job's model and data, to check or time a layout before a long run."""
        task = {"name": "train", "target": "parallelx.tasks.train.Train", "dropout": False, "resume": None}
        task_config = self.task.model_copy(update=task | {"steps": steps, "save": False})
        return self.model_copy(update={"task": task_config, "optimizer": OptimizerConfig()})
