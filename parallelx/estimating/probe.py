"""Traces a job's model on one short row, and scales the sizes up to the job's sequence length."""

import copy
import inspect
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from parallelx.data.batch import IGNORED_LABEL, ModelInputs, batch_rows, place
from parallelx.errors import Unsupported, first_line
from parallelx.estimating.trace import Trace, Tracer, stand_in
from parallelx.jobs.job import Job
from parallelx.models.activations import fuse_activations
from parallelx.models.calls import without_cache
from parallelx.models.kernels import Target, replace_kernels
from parallelx.models.randomness import Randomness, set_training
from parallelx.parallel.chunked_loss.logits import chunkable_head

_PRIMES = (5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47)
# A row with fewer activations than the first is traced at its own length. One with more than the second never is.
_CHEAP_ACTIVATIONS, _MOST_ACTIVATIONS = 2**21, 2**29
_CHUNKS = re.compile(r"(attention_window|block_size|chunk_length|chunk_size)$")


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
            cause = f"{type(error).__name__}: {first_line(error)}"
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
    stand_ins = {id(p): nn.Parameter(stand_in(p.shape, p.dtype), p.requires_grad) for p in meta_model.parameters()}
    model = copy.deepcopy(meta_model, stand_ins)
    replace_kernels(model, Target(dtype=torch.float64))
    if job.config.backend.name == "torch":
        fuse_activations(model)
    # With dropout the CPU's attention keeps every score, which a GPU's does not.
    Randomness(model).switch(on=trains and job.config.task.dropout and job.device_type == "cpu")
    set_training(model, trains)
    inputs: dict[str, Any] = place(row, torch.device("cpu"), job.weight_dtype)
    inputs |= _generation_arguments(model) if new_tokens else without_cache(model)
    tracer = Tracer(model, lengths)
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


def _mark_cache(tracer: Tracer, output: Any, prompt: int, new_tokens: int) -> None:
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
