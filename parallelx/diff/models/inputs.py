"""The batch that both models are run on: the user's text, or else a few sentences, or else random inputs."""

from dataclasses import dataclass, field
from typing import Any

from parallelx.config.schema import DataConfig
from parallelx.data.inputs import Inputs
from parallelx.data.sources import Source
from parallelx.diff.model import NamedModel
from parallelx.errors import UserError

MOST_ROWS = 8
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_SYNTHETIC_ROWS, _SYNTHETIC_LENGTH = 2, 48
_SENTENCES = [
    "The ferry left the harbour at seven, an hour later than the timetable said, because the fog had not lifted. "
    "By noon the passengers could see the islands, and most of them had gone up on deck.",
    "def mean(values):\n    if not values:\n        raise ValueError('empty')\n    return sum(values) / len(values)\n"
    "\nprint(mean([12, 7, 41]))  # 20.0",
]


@dataclass
class Text:
    """What the user has given to run the models on. Each row is cut to `length` tokens."""

    texts: list[str] = field(default_factory=list)
    path: str | None = None
    length: int = 256


def batch_for(model: NamedModel, given: Text) -> tuple[dict[str, Any], list[str]]:
    """The batch, as this model's tokenizer makes it, and the notes on what was cut or left out."""
    has_text = model.meta.main_input_name == "input_ids" and model.tokenizer is not None
    if not has_text and (given.texts or given.path):
        raise UserError("Neither model has a tokenizer that reads text. Drop --text and --data.")
    data, texts = DataConfig(name="prompts" if has_text else "synthetic"), given.texts or _SENTENCES
    rows, length = (len(texts), given.length) if has_text else (_SYNTHETIC_ROWS, _SYNTHETIC_LENGTH)
    notes = []
    if given.path:
        data = DataConfig(name="text", path=given.path)
        source = Source.for_training(data).rows([data.field, *_CHAT_COLUMNS])
        first = [row for _, row in zip(range(MOST_ROWS + 1), source, strict=False)]
        if first and not first[0].values.keys().isdisjoint(_CHAT_COLUMNS):
            data = DataConfig(name="chat", path=given.path)
        elif first and "text" not in first[0].values and "prompt" in first[0].values:
            data = DataConfig(name="text", path=given.path, field="prompt")
        rows = max(1, min(MOST_ROWS, len(first)))
        notes += [f"The models were run on the first {MOST_ROWS} rows of {given.path}."] if len(first) > rows else []
    inputs = Inputs(model.spec, model.meta, data, texts)
    batch = inputs.batch(rows, min(length, inputs.most_positions or length), labels=False)
    if inputs.is_encoder_decoder and "decoder_input_ids" not in batch:
        batch["decoder_input_ids"] = batch["input_ids"].clone()
    return dict(batch), notes + inputs.notes()
