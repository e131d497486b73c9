"""Every task's batches heed the keys under `data`."""

import pytest

from parallelx.config.schema import DataConfig, ModelConfig
from parallelx.data.inputs import Inputs
from parallelx.errors import UserError
from parallelx.models.spec import ModelSpec
from tests.finetune.samples import save_chat_model, write_rows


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
