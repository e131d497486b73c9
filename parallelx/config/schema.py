"""Every config key, with its type, its default and, for `--help`, its meaning.

The files in conf/ hold only what differs from these. The keys under `parallel` are in layout.py.
"""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from parallelx.config.layout import Layout
from parallelx.config.section import Count, CountOrZero, Dtype, Length, Positive, Section, Size
from parallelx.config.traits import TaskTraits, traits_of

DEFAULT_BATCH_SIZE = 4
# The default lengths: of rows that a model is to learn from, of other rows, and of those for a tiny model.
_FULL_LENGTH, _SHORT_LENGTH, _TINY_LENGTH = 1024, 32, 16


class Shape(Section):
    """The size of a batch."""

    batch_size: Size | None = None
    seq_len: Length | None = None


class ModelConfig(Section):
    """Which model to run, and where its config and weights come from."""

    name: str = "auto"
    """The model's label in reports."""
    name_or_path: str | None = None
    """A hub id or a folder. `model=ORG/NAME` and `model=./folder` set it."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    weights: Literal["pretrained", "random"] = "pretrained"
    """Where the weights come from. Random ones are seeded, and with them a preset needs no download."""
    size: Literal["full", "tiny"] = "full"
    """`tiny` is a small model of the same architecture, with random weights."""
    architecture: str | None = None
    """A transformers class name. The default is the one that the checkpoint's config names."""
    dimensions: dict[str, Any] = {}
    """A transformers config for random weights, as in model.dimensions.model_type=qwen3."""
    config: dict[str, Any] = {}
    """Overrides of the transformers config, as in model.config.n_layer=4."""
    quantization: Literal["nf4"] | None = None
    """Hold the blocks' frozen linear layers in 4 bits. A checkpoint that is already in 4 bits does not need it."""
    new_head: bool = False
    """Reinitialise a classifier's head. It is set for you if the data's classes differ from the head's."""
    random_if_unavailable: bool = False
    """Use random weights if the model cannot be fetched, in a job that neither trains nor saves."""
    unsupported_dtypes: list[Dtype] = []
    """The dtypes in which the model does not run even on one device."""
    benchmark: Shape = Shape()
    """The batch size and length for the compile suite."""
    trust_remote_code: bool = False
    """Run the code that comes with the model. It can do anything."""
    allow_pickle: bool = False
    """Load pickled weights. They can run any code."""


class BackendConfig(Section):
    """Which backend runs the job. Other keys are its arguments, such as DeepSpeed's `ds_config` and `offload`."""

    model_config = ConfigDict(extra="allow")

    name: str = "custom"
    """The backend's label in reports."""
    target: str = Field(default="parallelx.backends.torch.TorchBackend", alias="_target_")
    """The backend's class."""


class CompileConfig(Section):
    """Whether and how `torch.compile` is applied."""

    name: Literal["none", "inductor", "aot_eager", "cudagraphs"] = "none"
    """The compiler."""
    mode: str | None = None
    """One of inductor's modes, such as max-autotune."""
    whole: bool = False
    """Compile the model's forward as a whole, and not block by block."""
    closeness: Positive | None = None
    """Also require torch.allclose to the unsplit model, with this rtol and atol."""
    timeout: Positive = 1800
    """Seconds that one compilation may take before the job's `timeout` starts to count."""


class TaskConfig(Section):
    """What the job does with the model. All tasks share these keys, and a sweep over tasks can set any."""

    name: str = "auto"
    """The task's label in reports."""
    target: str | None = Field(default=None, alias="_target_")
    """The task's class."""
    batch_size: Size | None = None
    """Rows in the global batch, or pairs under data=preference. The default is 4, or one for each prompt."""
    seq_len: Length | None = None
    """Tokens in the longest row. Longer rows of text are truncated."""

    prompts: Annotated[
        list[Annotated[str, Field(min_length=1)]],
        Field(min_length=1),
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ] = ["Hello, I'm a language model,"]
    """The texts to continue."""
    max_new_tokens: Size = 20
    """How many tokens to generate."""
    max_length: Length | None = None
    """Prompt and new tokens together. When set, it replaces max_new_tokens."""
    cache: Literal["auto", "dynamic", "static"] = "auto"
    """The kind of key-value cache. `auto` is static if a decoding step can then be captured as a graph."""
    sample: bool = False
    """Sample tokens, as one device does after torch.manual_seed(seed). The default is greedy decoding."""
    temperature: Positive = 1.0
    """The sampling temperature."""
    top_k: CountOrZero = 50
    """Sample from this many of the likeliest tokens; 0 for all."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the likeliest tokens that together have this probability."""

    steps: Annotated[Count, Field(le=10**8)] | None = 3
    """Optimizer steps. For finetune it can be null, and `epochs` then sets the length."""
    accumulate: Size = 1
    """Gradient accumulation: the number of micro-batches into which each step's batch is divided."""
    clip: Annotated[float, Field(ge=0)] | None = 1.0
    """The largest gradient norm; null for no clipping."""
    lr: Positive = 1e-4
    """The learning rate."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    """The optimizer's weight decay."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward, to save memory."""
    padding_free: bool | None = None
    """Concatenate a micro-batch's rows and drop their padding. By default, finetune does so where it can."""
    dropout: bool = False
    """Train with the model's dropout, except in the steps that are verified."""
    save: bool = False
    """Write model/ with its training state."""
    resume: str | None = None
    """A saved folder to resume from."""

    epochs: Annotated[Positive, Field(le=10**6)] | None = None
    """For finetune: passes over the data, in place of `steps`."""
    warmup_steps: CountOrZero = 0
    """For finetune: steps in which the learning rate rises from 0."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """For finetune: the warm-up as a fraction of all steps, rounded up, in place of `warmup_steps`."""
    lr_schedule: Literal["constant", "linear", "cosine", "inverse_sqrt"] = "constant"
    """For finetune: how the learning rate decays."""
    eval_every: CountOrZero | None = None
    """For finetune: steps between evaluations."""
    save_every: CountOrZero | None = 500
    """For finetune: steps between checkpoints."""
    keep: Count = 3
    """For finetune: how many checkpoints to keep, in addition to the one with the lowest evaluation loss."""
    samples: Annotated[CountOrZero, Field(le=64)] = 3
    """For finetune: how many evaluation prompts the model continues, before and after training."""
    verify_every: CountOrZero | None = 1000
    """For finetune: steps between verifications."""

    options: dict[str, Any] = {}
    """The settings of a task of your own."""

    @property
    def traits(self) -> TaskTraits:
        return traits_of(self.name)


class OptimizerConfig(Section):
    """The optimizer for finetune. Keys other than `name` are the arguments of `hydra.utils.instantiate`."""

    model_config = ConfigDict(extra="allow")

    name: str = "adamw"
    """The optimizer's label in reports."""
    target: str = Field(default="torch.optim.AdamW", alias="_target_")
    """Any optimizer class."""


class LossConfig(Section):
    """The loss for finetune. Keys other than `name` are the arguments of `hydra.utils.instantiate`."""

    model_config = ConfigDict(extra="allow")

    name: str = "model"
    """The loss's label in reports."""
    target: str | None = Field(default=None, alias="_target_")
    """A loss_fn(output, batch), or a class or function that gives one. The default is the model's own loss."""

    @property
    def is_dpo(self) -> bool:
        return self.target == "parallelx.losses.DPO"

    @property
    def is_custom(self) -> bool:
        """Whether it is the user's function of the model's output. DPO takes the place of the model's own loss."""
        return self.target is not None and not self.is_dpo


class AdapterConfig(Section):
    """The LoRA adapter that the model gets, if any."""

    name: Literal["none", "lora"] = "none"
    """The kind of adapter."""
    r: Annotated[Count, Field(le=2**16)] = 8
    """LoRA's rank."""
    alpha: Positive = 16
    """LoRA's update is scaled by alpha / r."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Dropout on the adapter's input."""
    targets: Annotated[list[str], Field(min_length=1)] | str = "all-linear"
    """The names of layers, a regular expression for their paths, or all-linear."""
    modules_to_save: Annotated[list[str], Field(min_length=1)] | None = None
    """The names of modules that are trained in full, and saved with the adapter."""
    use_dora: bool = False
    """DoRA: each output of a layer gets a magnitude of its own."""
    use_rslora: bool = False
    """Scale the update by alpha / sqrt(r)."""
    merge: bool = False
    """Save the model with the adapter merged into its weights."""
    path: str | None = None
    """A saved adapter to start from. It brings its own settings."""


class DataConfig(Section):
    """Where the inputs come from."""

    name: Literal["synthetic", "text", "prompts", "chat", "dataset", "preference"] = "synthetic"
    """The kind of data."""
    path: str | None = None
    """A file, a folder or a hub id."""
    subset: str | None = None
    """A configuration of a data set on the hub."""
    split: str = "train"
    """The split to train on."""
    encoding: str | None = None
    """The encoding of text files that are not in UTF-8, -16 or -32."""

    field: str = "text"
    """The column of the text."""
    pair: str | None = None
    """The column of a second text."""
    label: str | None = "label"
    """The column of the class, or of the text that a generating model is to write."""
    labels: Annotated[list[str], Field(min_length=2)] | None = None
    """The classes, in the order of their ids. The default is those in the data."""
    chat_template: str | None = None
    """A Jinja file, in place of the tokenizer's template."""
    tokenizer: dict[str, Any] = {}
    """Arguments for loading the tokenizer, such as Whisper's language."""
    add_tokens: list[Annotated[str, Field(min_length=1)]] = []
    """Tokens to add to the tokenizer. The embeddings grow to hold them, and train."""

    shuffle: bool | None = None
    """Shuffle the rows. The default is to do so for finetune alone."""
    shuffle_mb: Positive = 32
    """The size of the buffer in which they are shuffled."""
    pack: bool = False
    """Fill each row with several documents."""

    eval_path: str | None = None
    """The data to evaluate on."""
    eval_split: str | None = None
    """A split of `path` to evaluate on, in place of `eval_path`."""
    eval_rows: Count | None = None
    """At most how many rows to evaluate on."""

    @property
    def has_source(self) -> bool:
        """Whether the rows are read from `path`."""
        return self.name in ("text", "chat", "dataset", "preference")

    @property
    def may_have_chats(self) -> bool:
        """Whether a row may be a conversation, which the chat template renders."""
        return self.name in ("chat", "dataset", "preference")

    @property
    def rows_together(self) -> int:
        """How many consecutive rows of a batch one example gives."""
        return 2 if self.name == "preference" else 1

    @property
    def has_evaluation(self) -> bool:
        return bool(self.eval_path or self.eval_split)


class MeasureConfig(Section):
    """How the job is timed."""

    warmup: Annotated[CountOrZero, Field(le=10**5)] = 1
    """Runs before the timed ones."""
    repeats: Annotated[CountOrZero, Field(le=10**5)] = 3
    """Timed runs. 0 turns timing off."""
    baseline: bool = True
    """Time the unsplit model on one device too, for the speed-up."""
    peak_flops: Positive | None = None
    """One device's FLOP/s, for utilisation. The default is its peak matmul throughput, as measured."""


class HardwareConfig(Section):
    """A cluster to predict for. Rates are one device's, and a link's in one direction."""

    name: str = "none"
    """`none` describes nothing, and `measured` times this machine's CPU."""
    device: Literal["cpu", "cuda"] = "cuda"
    """The kind of device."""
    memory_gb: Positive | None = None
    """Each device's memory."""
    reserved_gb: Annotated[float, Field(ge=0)] = 3
    """How much of that goes to the CUDA context, NCCL and fragmentation."""
    host_memory_gb: Positive = 64
    """The host's memory for each device."""
    tflops: Positive | None = None
    """The data sheet's dense TFLOP/s in 16 bits."""
    float32_tflops: Positive | None = None
    """The same in float32."""
    memory_gb_per_s: Positive | None = None
    """The bandwidth of a device's memory."""
    devices_per_node: Count = 8
    """The devices in one node. Tensor parallelism stays within a node."""
    intra_node_gb_per_s: Positive | None = None
    """The link between two devices of one node."""
    inter_node_gb_per_s: Positive | None = None
    """Each device's link to other nodes."""
    product_efficiency: Annotated[float, Field(gt=0, le=1)] = 0.65
    """The fraction of the peak FLOP/s that real matmuls reach."""
    bandwidth_efficiency: Annotated[float, Field(gt=0, le=1)] = 0.8
    """The fraction of each bandwidth that real work reaches."""
    operator_us: Positive = 10
    """Microseconds for the host to start an operator."""
    latency_us: Positive = 5
    """Microseconds for one hop of a collective."""

    RATES: ClassVar = ("tflops", "float32_tflops", "memory_gb_per_s", "intra_node_gb_per_s", "inter_node_gb_per_s")

    @property
    def is_described(self) -> bool:
        return self.name != "measured" and self != HardwareConfig()


class WandbConfig(Section):
    """Where results are logged in Weights & Biases."""

    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`auto` follows WANDB_MODE, and else is online if a key is set up."""
    project: str = "parallelx"
    """The run's project. WANDB_PROJECT changes the default."""
    entity: str | None = None
    """The user or team. The default is W&B's own."""
    group: str | None = None
    """The run's group. The default is WANDB_RUN_GROUP, or one for each sweep."""
    tags: list[str] = []
    """Tags, beside the job's own and those in WANDB_TAGS."""
    log_data: bool = False
    """Also log text that may come from the data: prompts, generated text, class names and error messages."""


class SweepConfig(Section):
    """What a multirun does after a failed job or an interruption."""

    fail_fast: bool = False
    """Stop a sweep at the first `fail` or `error`."""
    resume: bool = True
    """The same command resumes an interrupted sweep or fine-tuning run."""
    tasks: list[str] = []
    """The tasks of the sweep, which -m fills in. A job does not refuse a key that one of them uses."""
    swept: list[str] = []
    """The keys that have several values, which -m fills in. They name the W&B runs and the report's columns."""


class Config(Section):
    """The whole config of one job."""

    model: ModelConfig = ModelConfig()
    parallel: Layout = Layout()
    backend: BackendConfig = BackendConfig()
    compile: CompileConfig = CompileConfig()
    task: TaskConfig = TaskConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    loss: LossConfig = LossConfig()
    adapter: AdapterConfig = AdapterConfig()
    data: DataConfig = DataConfig()
    measure: MeasureConfig = MeasureConfig()
    hardware: HardwareConfig = HardwareConfig()
    wandb: WandbConfig = WandbConfig()
    sweep: SweepConfig = SweepConfig()

    dtype: Dtype = "float32"
    """What the model computes in. Training in 16 bits is mixed precision."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is CUDA if there is a GPU."""
    tf32: bool = False
    """Allow TF32 matmuls on CUDA. The job is then verified with float16's tolerances."""
    shared_memory: bool = True
    """Ranks on one Linux host exchange tensors through shared memory, in place of gloo."""
    fastest_kernels: bool = True
    """On a CPU, time the matmul kernels for each shape, and use the fastest."""
    profile: bool = False
    """Record a timeline of one step, and say where its time goes."""
    objective: str = "auto"
    """The metric that ranks a sweep, and that Hydra's sweeper gets. `auto` is the evaluation loss, or else speed."""
    patch: str | None = None
    """A function, as module.name, that changes the split model on every rank and never the reference."""
    verify: bool = True
    """Compare with one device. Without that, the verdict is `unverified`."""
    reference_memory_gb: Positive | None = None
    """The memory that the high-precision reference may use. The default is all that is free."""
    device_memory_gb: Positive | None = None
    """Each device's memory, for choosing a layout and for refusing a job that would not fit."""
    save_tensors: bool = False
    """Write the inputs and outputs to tensors.safetensors."""
    dry_run: bool = False
    """Predict memory, and with `hardware` speed, without loading weights."""
    timeout: Positive = 600
    """Seconds without progress before the job is stopped."""
    seed: Annotated[int, Field(ge=0, lt=2**32, strict=True)] = 0
    """Seeds weights, data, dropout and sampling."""

    @property
    def has_adapter(self) -> bool:
        return self.adapter.name != "none"

    @property
    def saves_model(self) -> bool:
        return self.task.save or self.task.traits.always_saves

    def flattened(self, *, include: Any = None, exclude: Any = None) -> dict[str, Any]:
        """The settings as JSON values, by dotted key."""
        values: dict[str, Any] = {}
        for name, value in self.model_dump(mode="json", include=include, exclude=exclude).items():
            if isinstance(value, dict):
                values |= {f"{name}.{key}": each for key, each in value.items()}
            else:
                values[name] = value
        return values

    def sequence_length(self, most_positions: int | None = None) -> int:
        """`task.seq_len`, or its default for this data and for a model with so many positions."""
        if self.task.seq_len:
            return self.task.seq_len
        if self.data.may_have_chats or (self.data.has_source and self.task.traits.streams_data):
            return min(_FULL_LENGTH, most_positions or _FULL_LENGTH)
        return _TINY_LENGTH if self.model.size == "tiny" else _SHORT_LENGTH

    def as_short_job(self, steps: int) -> "Config":
        """A job on which to check or time the layout: this one or, if it streams data, a few steps of task=train."""
        if not self.task.traits.streams_data:
            return self
        task = {"name": "train", "target": "parallelx.tasks.train.Train", "dropout": False, "resume": None}
        task_config = self.task.model_copy(update=task | {"steps": steps, "save": False})
        return self.model_copy(update={"task": task_config, "optimizer": OptimizerConfig()})
