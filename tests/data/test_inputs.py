"""Every task's batches heed the keys under `data`."""

import pytest

from parallelx.config.schema import DataConfig, ModelConfig
from parallelx.data.inputs import Inputs
from parallelx.data.position import Position
from parallelx.errors import UserError
from parallelx.models.spec import ModelSpec
from tests.finetune.samples import save_chat_model, write_rows
from tests.helpers import twin_spec


@pytest.fixture
def inputs(tmp_path):
    save_chat_model(tmp_path / "model")
    spec = ModelSpec(ModelConfig(name_or_path=str(tmp_path / "model")))
    path = write_rows(tmp_path / "rows.jsonl", [{"text": "one", "other": "two"}])
    return lambda **keys: Inputs(spec, spec.meta_model(), DataConfig(name="text", path=str(path), **keys), [])


def first_row(batch):
    return bytes(batch["input_ids"][0].tolist())


def test_the_second_text_is_read(inputs):
    assert first_row(inputs(pair="other").batch(1, 16, labels=True)) == b"onetwo"
    assert first_row(inputs(pair="other").prompts(1, 16)) == b"onetwo"


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_tokenizer_gets_its_arguments(inputs, shuffle):
    made = inputs(tokenizer={"truncation_side": "left"}, shuffle=shuffle)
    assert first_row(made.batch(1, 2, labels=True)) == b"ne"


def test_a_template_that_cannot_be_read_is_named(inputs, tmp_path):
    with pytest.raises(UserError, match=r"data\.chat_template"):
        inputs(chat_template=str(tmp_path), shuffle=True).batch(1, 16, labels=True)


def test_a_short_file_of_texts_fills_the_batch(inputs):
    assert len(inputs().batch(3, 16, labels=True)["input_ids"]) == 3


def test_a_run_goes_through_all_prompts_and_resumes_among_them():
    spec = twin_spec("llama")
    stream = Inputs(spec, spec.meta_model(), DataConfig(name="prompts"), ["aa", "bb", "cc"], legible=True).stream(2, 8)
    first = next(stream.endless(Position()))
    batches = first.batch, next(stream.endless(first.position)).batch
    assert [stream.encoder.decode(batch["input_ids"].flatten().tolist()) for batch in batches] == ["aabb", "ccaa"]
