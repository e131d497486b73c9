"""Gives the model embeddings for the tokens in `data.add_tokens`."""

import dataclasses

from parallelx.config.schema import DataConfig
from parallelx.data.tokenizer import configured_tokenizer
from parallelx.errors import ConfigError, Unsupported
from parallelx.models.saved_adapter import base_meta_model, with_vocabulary
from parallelx.models.spec import ModelSpec
from parallelx.models.structure import stored_buffers


def fitted_to_added_tokens(spec: ModelSpec, data: DataConfig, notes: list[str]) -> ModelSpec:
    """The spec with a row for each token, in embeddings that train. Rows that the model has to spare are used first."""
    if not data.add_tokens:
        return spec
    plain, tokenizer = spec.tokenizer(), configured_tokenizer(spec, data)
    if plain is None or tokenizer is None:
        raise ConfigError([f"data.add_tokens is set, but {spec.settings.name} has no tokenizer of its own. Drop it."])
    known = plain.get_vocab()
    new = [token for token in dict.fromkeys(data.add_tokens) if token not in known]
    if len(new) < len(set(data.add_tokens)):
        notes.append(f"The tokenizer has {len(set(data.add_tokens)) - len(new)} of data.add_tokens already.")
    if not new:
        return spec
    if spec.adapter_folder:
        problem = f"data.add_tokens has {new[0]}, but a saved adapter cannot get new embeddings"
        raise ConfigError([f"{problem}. Merge it with task=checkpoint adapter.merge=true, and start from that model."])
    rows = max(tokenizer.convert_tokens_to_ids(new)) + 1
    if rows > spec.stored_config.get_text_config().vocab_size:
        spec = with_vocabulary(spec, rows)
        _refuse_unless_resizable(spec, rows)
    if rows > (size := spec.config.get_text_config().vocab_size):
        raise ConfigError([f"The added tokens need {rows} embeddings, and model.config sets {size}. Drop that."])
    if spec.adapter:
        notes.append("For the added tokens, the embeddings are trained in full and are saved with the adapter.")
    return dataclasses.replace(spec, has_added_tokens=True)


def _refuse_unless_resizable(spec: ModelSpec, rows: int) -> None:
    """Only parameters can grow. BART, for one, keeps a bias for each token in a buffer."""
    model = base_meta_model(spec)
    for name, buffer in stored_buffers(model).items():
        if spec.pretrained and rows in buffer.shape:
            raise Unsupported(
                f"{name} cannot grow for data.add_tokens; start from a model that was saved after "
                "resize_token_embeddings."
            )
