"""Which arguments of `generate` let the data ranks divide the rows, and which no split can take."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from parallelx.api.guards.agreement import gather_batches, own_or_borrowed
from parallelx.api.guards.inputs import RESCALED_POSITIONS
from parallelx.api.guards.outputs import mark_missing_cache
from parallelx.data.splitting import join_batches
from parallelx.errors import UserError
from parallelx.models.structure import rescaled_past, transformers_model
from parallelx.parallel.generation import generation_setting, has_stock_loop, prompts_of
from parallelx.parallel.mesh import Mesh
from parallelx.parallel.model import ParallelModel
from parallelx.utils.generators import generator_of
from parallelx.utils.trees import leaves

_PLAIN = (type(None), bool, int, float, str)
# Objects that treat every row alike, and so do not keep the rows from being divided.
_ROWLESS_OBJECTS = ("generation_config", "tokenizer", "compile_config", "watermarking_config")


def check_arguments(model: ParallelModel, arguments: dict[str, Any]) -> None:
    """Refuse the settings of `generate` under which the ranks would fall out of step."""
    setting = functools.partial(generation_setting, model.module, arguments)
    by_clock = setting("max_time") or any(
        hasattr(each, "max_time") for each in arguments.get("stopping_criteria") or ()
    )
    if model.is_partial and by_clock:
        raise UserError("With max_time the ranks would stop at different tokens. Use max_new_tokens.")
    if not model.plan.pipeline:
        return
    if setting("assistant_early_exit"):
        raise UserError("assistant_early_exit skips layers that pipeline stages wait for. Use the tensor axis.")
    if arguments.get("inputs_embeds") is not None and not model.module.config.is_encoder_decoder:
        raise UserError(
            "Stages are planned for token ids or for inputs_embeds, and generate would need both. Pass input_ids, or "
            "generate on another axis."
        )
    if getattr(getattr(model.module, "active_peft_config", None), "is_prompt_learning", False):
        raise UserError("PEFT adds a learned prompt outside the pipeline's stages. Generate on another axis.")


def obstacle_to_dividing(model: ParallelModel, arguments: dict[str, Any]) -> str | None:
    """Why every data rank must generate for all rows, if it must. A callback may count or remember rows."""
    setting = functools.partial(generation_setting, model.module, arguments)
    prompts = prompts_of(model.module, arguments)
    for name, value in arguments.items():
        is_plain = all(isinstance(leaf, _PLAIN) for leaf in leaves(value))
        is_known = name in prompts or name in _ROWLESS_OBJECTS or name.endswith("_token_id")
        if name == "adapter_names" or not (is_plain or is_known):
            return f"{name} may depend on which row is which"
    if isinstance(setting("decoder_start_token_id"), list | torch.Tensor):
        return "decoder_start_token_id has an entry for each row"
    if (mask := prompts.get("attention_mask")) is not None and not mask.all():
        new_tokens = setting("max_new_tokens")
        longest = mask.shape[1] + new_tokens if new_tokens else setting("max_length") or mask.shape[1] + 20
        if longest > rescaled_past(transformers_model(model.module)):
            return RESCALED_POSITIONS
    is_searching = (setting("num_beams") or 1) > 1
    is_detailed = is_searching or setting("output_hidden_states") or setting("output_attentions")
    if setting("return_dict_in_generate") and is_detailed:
        return "the scores of beams, hidden states and attentions cannot be gathered"
    if not has_stock_loop(model.module):
        return f"{type(transformers_model(model.module)).__name__} has a decoding loop of its own"
    if setting("do_sample") and is_searching:
        return "sampled beams draw until the last row ends"
    return prompts.indivisible


def named_arguments(model: Any, args: tuple, arguments: dict[str, Any]) -> dict[str, Any]:
    """All arguments by name, with the prompt under the name that the model's `forward` has for it."""
    inner = transformers_model(model)
    arguments = dict(zip(inspect.signature(inner.generate).parameters, args, strict=False)) | arguments
    if (prompt := arguments.pop("inputs", None)) is not None:
        arguments[inner.main_input_name] = prompt
    return arguments


def generate_local(model: ParallelModel, arguments: dict[str, Any], *, gather: bool) -> Any:
    """Generate for this data rank's own prompts or, with `gather`, for all ranks' as one batch."""
    mesh = model.mesh
    prompts = prompts_of(model.module, arguments).to(model.mesh.device)
    options = {name: value for name, value in arguments.items() if name not in prompts}
    if gather:
        # A decoder continues its prompt, so padding goes before it.
        joined = join_batches(gather_batches(prompts, mesh), pad_left=not prompts.config.is_encoder_decoder)
        if obstacle := obstacle_to_dividing(model, joined | options):
            raise UserError(f"The data ranks' prompts cannot be joined, since {obstacle}. Pass gather=False.")
        return mark_missing_cache(model.generate_rows(joined | options, gather=True))
    sizes = mesh.data.gather_objects(prompts.rows)
    held = prompts if all(sizes) or not any(sizes) else own_or_borrowed(prompts, sizes, mesh)
    output = model.generate_rows(held | options, gather=True, rows="own")
    return output if held is prompts else None


@contextlib.contextmanager
def own_generator_kept(mesh: Mesh) -> Iterator[None]:
    """Restore this data rank's generator afterwards. Sampling overwrites it with the first rank's."""
    generator = generator_of(mesh.device)
    state = generator.get_state()
    yield
    if mesh.data.rank > 0:
        generator.set_state(state)
