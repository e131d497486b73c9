"""Records every tensor's size and lifetime in one forward on a short row, scaled up to the job's sequence length.

The weights are stand-ins, and matmuls are skipped.
"""

import collections
import contextlib
import copy
import inspect
import math
import re
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from parallelx.data.batch import IGNORED_LABEL, ModelInputs, batch_rows, place
from parallelx.errors import Unsupported, cause_of
from parallelx.jobs.job import Job
from parallelx.models.activations import fuse_activations
from parallelx.models.calls import without_cache
from parallelx.models.kernels import Target, replace_kernels
from parallelx.models.randomness import Randomness, set_training
from parallelx.models.structure import cast_by_autocast
from parallelx.parallel.chunked_loss.logits import chunkable_head
from parallelx.utils.trees import map_tensors, tensors

_aten = torch.ops.aten
_MATMULS = {_aten.mm.default, _aten.addmm.default, _aten.bmm.default, _aten.baddbmm.default}
_COPIES = {_aten._to_copy.default, _aten.clone.default}
_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu.default
# A weight with more elements than this is one number, repeated.
_MOST_REAL_ELEMENTS = 2**16
NEVER = 2**31
_PRIMES = (5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47)
# A row with fewer activations than the first is traced at its own length. One with more than the second never is.
_CHEAP_ACTIVATIONS, _MOST_ACTIVATIONS = 2**21, 2**29
_CHUNKS = re.compile(r"(attention_window|block_size|chunk_length|chunk_size)$")


@dataclass
class Allocation:
    """One tensor's size and lifetime in a trace.

    Times are counted in operators. The size is for one row at the job's length.
    """

    born: int
    bytes: float
    # False for what is made from weights alone, such as their 16-bit copies.
    per_row: bool
    # Computed from weights, unlike a mask: it has a gradient, and a tensor split can divide it.
    learned: bool
    last_read: int = 0
    died: int = NEVER
    saved: bool = False
    # For a tensor in the cache, how many times larger it is at the last token. Otherwise 0.
    growth: float = 0.0
    # Autocast's copy of a weight, which FSDP gathers in 16 bits to begin with.
    is_cast: bool = False


@dataclass(frozen=True)
class CallSpan:
    """One call of a module."""

    start: int
    stop: int
    output_bytes: float


@dataclass
class Trace:
    """One recorded forward: its tensors, each operator's cost, and when each module and parameter is used."""

    # For each field of Allocation, an array of all tensors' values.
    tensors: SimpleNamespace
    # For each operator: its FLOP for one row, and the bytes of the weights that it multiplies by.
    flops: numpy.ndarray
    weight_bytes: numpy.ndarray
    calls: dict[str, list[CallSpan]] = field(default_factory=dict)
    # When each parameter is read.
    uses: dict[str, list[int]] = field(default_factory=dict)

    @property
    def end(self) -> int:
        return len(self.flops)


def _stand_in(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """Zeros in place of a weight. A large one is a single expanded value, so it takes no memory."""
    repeated = torch.zeros((), dtype=dtype).expand(shape)
    return repeated if shape.numel() > _MOST_REAL_ELEMENTS else repeated.contiguous()


class _Tracer(TorchDispatchMode):
    """Records a `Trace` of a model whose weights come from `_stand_in`.

    `lengths` maps each probe length, a prime, to the job's own length.
    """

    def __init__(self, model: nn.Module, lengths: dict[int, int]) -> None:
        super().__init__()
        self._model, self._lengths = model, lengths
        self._parameters = {id(value.untyped_storage()): name for name, value in model.named_parameters()}
        self._castable = {id(model.get_parameter(name).untyped_storage()) for name in cast_by_autocast(model)}
        self._live: dict[int, tuple[Allocation, weakref.ref]] = {}
        self._allocations: list[Allocation] = []
        self._flops: list[float] = []
        self._weight_bytes: list[float] = []
        self._calls: dict[str, list[CallSpan]] = collections.defaultdict(list)
        self._uses: dict[str, list[int]] = collections.defaultdict(list)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        starts: list[int] = []

        def leave(name: str, output: Any) -> None:
            size = sum(self._scaled(tensor.numel()) * tensor.itemsize for tensor in tensors(output)[:1])
            self._calls[name].append(CallSpan(starts.pop(), len(self._flops), size))

        def save(tensor: torch.Tensor) -> None:
            """Mark a tensor as saved for backward. No backward follows, so it is freed like any other."""
            if allocation := self.allocation_of(tensor):
                allocation.saved = True

        for name, module in self._model.named_modules():
            module.register_forward_pre_hook(lambda *_: starts.append(len(self._flops)))
            module.register_forward_hook(lambda _, __, output, name=name: leave(name, output))
        with torch.autograd.graph.saved_tensors_hooks(save, lambda _: torch.empty(0)), self:
            yield

    def allocation_of(self, tensor: torch.Tensor) -> Allocation | None:
        entry = self._live.get(id(tensor.untyped_storage()))
        return entry[0] if entry else None

    def trace(self) -> Trace:
        """The trace so far. Tensors that are still alive count as the model's output."""
        columns = {
            name: numpy.array([getattr(allocation, name) for allocation in self._allocations], kind)
            for name, kind in Allocation.__annotations__.items()
        }
        flops, weight_bytes = numpy.array(self._flops), numpy.array(self._weight_bytes)
        return Trace(SimpleNamespace(**columns), flops, weight_bytes, dict(self._calls), dict(self._uses))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func is _aten._unsafe_view.default:
            return func(*args, **kwargs)
        now, inputs = len(self._flops), tensors((args, kwargs))
        sources, weights, is_learned = set(), [], False
        for tensor in inputs:
            key = id(tensor.untyped_storage())
            sources.add(key)
            if key in self._parameters:
                self._uses[self._parameters[key]].append(now)
                weights.append(tensor)
            elif allocation := self.allocation_of(tensor):
                allocation.last_read = now
                is_learned = is_learned or allocation.learned
                if not allocation.per_row:
                    weights.append(tensor)
        from_weights = bool(weights) and len(weights) == len(inputs)
        result, flops = _run(func, args, kwargs, from_weights=from_weights)
        is_shifted = any(self._scaled(tensor.numel()) > tensor.numel() for tensor in inputs)
        for tensor in tensors(result):
            if id(tensor.untyped_storage()) not in sources:
                size = tensor.numel() if from_weights else self._elements(tensor, may_be_shifted=is_shifted)
                learned = (is_learned or bool(weights)) and tensor.is_floating_point()
                allocation = Allocation(now, size * tensor.itemsize, not from_weights, learned, now)
                is_copy = func in _COPIES and sources <= self._castable
                allocation.is_cast = is_copy and tensor.itemsize < args[0].itemsize
                self._watch(tensor, allocation)
        self._flops.append(self._scaled(flops))
        self._weight_bytes.append(sum(weight.numel() * weight.itemsize for weight in weights) if flops else 0)
        return result

    def _watch(self, tensor: torch.Tensor, allocation: Allocation) -> None:
        key = id(tensor.untyped_storage())

        def died(_: object) -> None:
            allocation.died = len(self._flops)
            del self._live[key]

        self._allocations.append(allocation)
        self._live[key] = allocation, weakref.ref(tensor.untyped_storage(), died)

    def _elements(self, tensor: torch.Tensor, *, may_be_shifted: bool) -> float:
        count = self._scaled(tensor.numel())
        if count == tensor.numel() and may_be_shifted:
            # A loss that drops each row's last position.
            return count * math.prod((job - 1) / (p - 1) for p, job in self._lengths.items() if p - 1 in tensor.shape)
        return count

    def _scaled(self, count: int) -> float:
        """Scale an element or FLOP count from the probe lengths to the job's lengths.

        No width is a multiple of a probe length, so its powers in a count are the dims that run over tokens.
        """
        scaled = float(count)
        for probe, job in self._lengths.items():
            dims = sum(count % probe**power == 0 for power in (1, 2))
            scaled *= (job / probe) ** dims
        return scaled


def _run(func: Any, args: Any, kwargs: dict[str, Any], *, from_weights: bool) -> tuple[Any, int]:
    """The operator's result, or zeros of its shape where it would read a whole weight; and its FLOP."""
    if func in _MATMULS:
        left, right = args[-2:]
        return left.new_zeros(*left.shape[:-1], right.shape[-1]), 2 * left.numel() * right.shape[-1]
    if func is _aten.convolution.default:
        output = _shapes_only(func, args, kwargs, lambda shape, dtype: torch.zeros(shape, dtype=dtype))
        return output, 2 * output.numel() * args[1][0].numel()
    if from_weights and any(tensor.numel() > _MOST_REAL_ELEMENTS for tensor in tensors(args)):
        if func in _COPIES:
            return _stand_in(args[0].shape, kwargs.get("dtype") or args[0].dtype), 0
        return _shapes_only(func, args, kwargs, _stand_in), 0
    flops = 4 * args[0].numel() * args[1].shape[-2] if func is _ATTENTION else 0
    return func(*args, **kwargs), flops


def _shapes_only(func: Any, args: Any, kwargs: Any, make: Callable[[torch.Size, torch.dtype], torch.Tensor]) -> Any:
    args, kwargs = map_tensors(lambda tensor: torch.empty_like(tensor, device="meta"), (args, kwargs))
    return map_tensors(lambda tensor: make(tensor.shape, tensor.dtype), func(*args, **kwargs))


@dataclass
class Pass:
    """One way in which a job runs its model. `new_tokens` is set for generation, whose trace is of the prompt."""

    trace: Trace
    rows: int
    length: int
    trains: bool = False
    new_tokens: int = 0
    # In training, the layer whose logits a chunked loss never holds, and their width.
    head: str | None = None
    vocabulary: int = 0
    experts_per_token: int = 1


def probe(job: Job, meta_model: nn.Module) -> list[Pass]:
    """Trace each pass that the job makes. Raises Unsupported for a model whose `forward` needs real weights."""
    workload, passes = job.workload, []
    if workload.batches:
        passes.append(_pass(job, meta_model, workload.batches[0], trains=job.trains, new_tokens=0))
    if workload.prompts:
        passes.append(_pass(job, meta_model, workload.prompts, trains=False, new_tokens=workload.new_tokens))
    return passes


def _pass(job: Job, meta_model: nn.Module, batch: ModelInputs, *, trains: bool, new_tokens: int) -> Pass:
    lengths = {value.shape[1] for value in batch.values() if _is_sequence(value)}
    length = max(lengths, default=1)
    activations = length * sum(max(parameter.shape) for parameter in meta_model.parameters() if parameter.ndim > 1)
    pairs = zip(_free_primes(meta_model), sorted(lengths), strict=False)
    # Some models insist on their length, and those that work in chunks take another path on a short row.
    attempts: list[dict[int, int]] = []
    if activations > _CHEAP_ACTIVATIONS:
        attempts.append({prime: own for prime, own in pairs if prime < own})
    if activations < _MOST_ACTIVATIONS:
        attempts.append({})
    config = job.model.config.get_text_config()
    if any(value and _CHUNKS.search(key) for key, value in vars(config).items()):
        attempts.reverse()
    for shortened in attempts:
        try:
            trace = _trace(job, meta_model, _one_row(batch, shortened), shortened, trains=trains, new_tokens=new_tokens)
            head = chunkable_head(meta_model) if trains else None
            name = next((name for name, module in meta_model.named_modules() if module is head), None)
            vocabulary = len(head.weight) if head else 0
            top_k = getattr(config, "num_experts_per_tok", None) or 1
            return Pass(trace, batch_rows(batch), length, trains, new_tokens, name, vocabulary, top_k)
        except Exception as error:
            cause = cause_of(error)
    raise Unsupported(f"the model's forward fails without its weights ({cause})")


def _is_sequence(value: torch.Tensor) -> bool:
    return value.ndim == 2 and not value.is_floating_point()


def _free_primes(model: Any) -> list[int]:
    """Probe lengths that divide none of the model's sizes, so that a trace can tell the sequence's dims apart."""
    counts = [value for value in vars(model.config.get_text_config()).values() if type(value) is int and value < 64]
    sizes = {size for parameter in model.parameters() for size in parameter.shape}.union(filter(None, counts))
    return [prime for prime in _PRIMES if all(size % prime for size in sizes)]


def _one_row(batch: ModelInputs, lengths: dict[int, int]) -> ModelInputs:
    probe_length = {own: prime for prime, own in lengths.items()}
    row = {
        name: (value[:1, : probe_length.get(value.shape[1])] if _is_sequence(value) else value[:1]).clone()
        for name, value in batch.items()
    }
    if "attention_mask" in row:
        # With any padding in the batch, attention builds a mask for every row.
        row["attention_mask"].fill_(1)[:, -1] = batch["attention_mask"].min()
    if "labels" in row and _is_sequence(row["labels"]):
        row["labels"].masked_fill_(row["labels"] == IGNORED_LABEL, 0)
    return row


def _trace(
    job: Job, meta_model: Any, row: ModelInputs, lengths: dict[int, int], *, trains: bool, new_tokens: int
) -> Trace:
    stand_ins = {id(p): nn.Parameter(_stand_in(p.shape, p.dtype), p.requires_grad) for p in meta_model.parameters()}
    model = copy.deepcopy(meta_model, stand_ins)
    replace_kernels(model, Target(dtype=torch.float64))
    if job.config.backend.name == "torch":
        fuse_activations(model)
    # With dropout the CPU's attention keeps every score, which a GPU's does not.
    Randomness(model).switch(on=trains and job.config.task.dropout and job.device_type == "cpu")
    set_training(model, trains)
    inputs: dict[str, Any] = place(row, torch.device("cpu"), job.weight_dtype)
    inputs |= _generation_arguments(model) if new_tokens else without_cache(model)
    tracer = _Tracer(model, lengths)
    autocast = job.autocasting(torch.device("cpu"))
    with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(trains), autocast, tracer.recording():
        output = model(**inputs)
    if new_tokens:
        prompt = 1 if model.config.is_encoder_decoder else row["input_ids"].shape[1]
        _mark_cache(tracer, output, lengths.get(prompt, prompt), new_tokens)
    return tracer.trace()


def _generation_arguments(model: Any) -> dict[str, Any]:
    """What `generate` adds to its first call."""
    arguments: dict[str, Any] = dict.fromkeys(without_cache(model), True)
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        arguments["logits_to_keep"] = 1
    if model.config.is_encoder_decoder:
        arguments["decoder_input_ids"] = torch.zeros(1, 1, dtype=torch.long)
    return arguments


def _mark_cache(tracer: _Tracer, output: Any, prompt: int, new_tokens: int) -> None:
    """Record how much each tensor in the cache grows by the last token.

    Keys and values grow with each token, up to a sliding window. Recurrent and cross-attention states do not.
    """
    whole = output.get("past_key_values", output.get("cache_params"))
    growing = getattr(whole, "self_attention_cache", whole)
    for cache in (growing, getattr(whole, "cross_attention_cache", None)):
        for layer in getattr(cache, "layers", []):
            last = min(prompt + new_tokens, getattr(layer, "sliding_window", None) or prompt + new_tokens)
            for name, value in vars(layer).items():
                if isinstance(value, torch.Tensor) and (allocation := tracer.allocation_of(value)):
                    allocation.growth = last / prompt if cache is growing and name in ("keys", "values") else 1.0
