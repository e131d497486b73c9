"""Which jobs decode with a captured step, and the short generation that captures it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import StaticCache, StaticLayer, StaticSlidingWindowLayer

from parallelx.backends.capturing.decoding import TOKENS_TO_CAPTURE, CapturedDecoding
from parallelx.backends.compiling.compiler import Compiler
from parallelx.backends.compiling.support import can_compile_whole
from parallelx.data.batch import batch_rows
from parallelx.errors import cause_of
from parallelx.jobs.job import Job
from parallelx.models.generation_settings import stop_after
from parallelx.models.structure import is_built_in, transformers_model
from parallelx.parallel.generation import has_stock_loop
from parallelx.parallel.model import ParallelModel

# Attention reads all of a static cache from the first token on, and the proof copies it. Past this many positions,
# over all rows, that can cost more than Python does.
MOST_POSITIONS = 4096
_PLAIN_LAYERS = (StaticLayer, StaticSlidingWindowLayer)
# The prompt's logits and the next step's must be those of the job's usual cache, to within rounding.
_COMPARED_STEPS, _LEAST_LIMIT = 2, 1e-4


def can_capture(job: Job, model: Any) -> bool:
    """Whether to try. What the step's own Python does shows only in the attempt."""
    config, layout = job.config, job.config.parallel
    if job.trains or config.task.cache == "dynamic" or job.workload.new_tokens <= TOKENS_TO_CAPTURE:
        return False
    # Code from outside transformers may count its calls where no attribute shows it.
    if config.patch or not is_built_in(transformers_model(model)):
        return False
    if layout.context > 1 or layout.expert > 1 or not can_compile_whole(layout):
        return False
    # On a GPU, a compiled step is a CUDA graph.
    if config.compile.name != "none" and job.device_type != "cpu":
        return False
    return _suits_static_cache(job, transformers_model(model))


def _suits_static_cache(job: Job, model: Any) -> bool:
    """Whether a static cache gives what a dynamic one does, at little cost."""
    prompts = job.workload.prompts or {}
    if model.config.is_encoder_decoder or "input_ids" not in prompts:
        return False
    if batch_rows(prompts) * _length(job) > MOST_POSITIONS:
        return False
    # Except under sdpa, padding attends to the whole cache. Its routing would then differ from the reference's.
    is_padded = "attention_mask" in prompts and not prompts["attention_mask"].all()
    if is_padded and model.config.get_text_config()._attn_implementation != "sdpa":
        return False
    settings = model.generation_config
    has_own_cache = settings.use_cache is False or settings.cache_implementation not in (None, "static")
    # transformers tests a static cache only on the models that have this flag.
    if has_own_cache or not (has_stock_loop(model) and getattr(model, "_can_compile_fullgraph", False)):
        return False
    cache = StaticCache(model.config.get_text_config(decoder=True), max_cache_len=_length(job))
    layers = [layer for layer in cache.layers if isinstance(layer, StaticLayer)]
    # Other kinds choose positions by their scores, and break ties in another way than their dynamic kind does.
    if any(type(layer) not in _PLAIN_LAYERS for layer in layers):
        return False
    # Some models ignore their config's window in the prompt, unless the cache is static.
    return all(layer.max_cache_len >= prompts["input_ids"].shape[1] for layer in layers)


def _length(job: Job) -> int:
    return (job.workload.prompts or {})["input_ids"].shape[1] + job.workload.new_tokens


def capture_decoding(
    job: Job, parallel: ParallelModel, arguments: dict[str, Any], compiler: Compiler | None
) -> CapturedDecoding | None:
    """Capture a step in a short generation. If any rank cannot, the model is left as it was, and the log says why."""
    decoding = CapturedDecoding(parallel, compiler, _length(job))
    try:
        static = _first_logits(decoding.generate, arguments, TOKENS_TO_CAPTURE)[:_COMPARED_STEPS]
        with compiler.eager() if compiler else contextlib.nullcontext():
            usual = _first_logits(functools.partial(parallel.generate_rows, gather=True), arguments, _COMPARED_STEPS)
        if not (static - usual).norm() <= max(_LEAST_LIMIT, 8 * torch.finfo(job.dtype).eps) * usual.norm():
            decoding.drop("a static cache gives other logits")
    except Exception as error:
        # If the static cache is not the cause, the job's own generation raises it again.
        decoding.drop(f"a static cache gives {cause_of(error)}")
    if any(parallel.mesh.world.gather_objects(decoding.program is None)):
        decoding.drop("some rank has no step to capture")
        decoding.close()
        return None
    print(f"The decoding step is captured, as {len(decoding.program or ())} operators.")
    return decoding


def _first_logits(generate: Callable[[dict[str, Any]], Any], arguments: dict[str, Any], tokens: int) -> torch.Tensor:
    short = {"min_new_tokens": tokens, "stopping_criteria": stop_after(tokens), "do_sample": False}
    return torch.stack(generate(arguments | short | {"return_dict_in_generate": True, "output_logits": True}).logits)
