"""Which jobs decode with a captured step, and the short generation that captures it."""

from typing import Any

from transformers import StaticCache, StaticLayer, StaticSlidingWindowLayer

from parallelx.backends.capturing.decoding import TOKENS_TO_CAPTURE, CapturedDecoding
from parallelx.backends.compiling.compiler import Compiler
from parallelx.backends.compiling.support import can_compile_whole
from parallelx.data.batch import batch_rows
from parallelx.errors import cause_of
from parallelx.jobs.job import Job
from parallelx.models.generation_settings import stop_after
from parallelx.models.structure import transformers_model
from parallelx.parallel.generation import has_stock_loop
from parallelx.parallel.model import ParallelModel

# Attention reads all of a static cache from the first token on, and the proof copies it. Past this many positions,
# over all rows, that can cost more than Python does.
MOST_POSITIONS = 4096
_PLAIN_LAYERS = (StaticLayer, StaticSlidingWindowLayer)


def can_capture(job: Job, model: Any) -> bool:
    """Whether to try. What the step's own Python does shows only in the attempt."""
    config, layout = job.config, job.config.parallel
    # A patch may count its calls, and the verdict is to see it do so.
    if job.trains or config.patch or config.task.cache == "dynamic" or job.workload.new_tokens <= TOKENS_TO_CAPTURE:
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
    # Other kinds choose positions by their scores, and break ties in another way than their dynamic kind does.
    layers = StaticCache(model.config.get_text_config(decoder=True), max_cache_len=1).layers
    return all(type(layer) in _PLAIN_LAYERS for layer in layers if isinstance(layer, StaticLayer))


def _length(job: Job) -> int:
    return (job.workload.prompts or {})["input_ids"].shape[1] + job.workload.new_tokens


def capture_decoding(
    job: Job, parallel: ParallelModel, arguments: dict[str, Any], compiler: Compiler | None
) -> CapturedDecoding | None:
    """Capture a step in a short generation. If any rank cannot, the model is left as it was, and the log says why."""
    decoding = CapturedDecoding(parallel, compiler, _length(job))
    short = {"min_new_tokens": TOKENS_TO_CAPTURE, "stopping_criteria": stop_after(TOKENS_TO_CAPTURE)}
    try:
        decoding.generate(arguments | short)
    except Exception as error:
        # If the static cache is not the cause, the job's own generation raises it again.
        decoding.drop(f"a static cache gives {cause_of(error)}")
    if any(parallel.mesh.world.gather_objects(decoding.program is None)):
        decoding.drop("some rank has no step to capture")
        decoding.close()
        return None
    print(f"The decoding step is captured, as {len(decoding.program or ())} operators.")
    return decoding
