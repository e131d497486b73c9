"""Every task's batches heed the keys under `data`."""

import pytest

from parallelx.config.schema import DataConfig, ModelConfig
from parallelx.data.inputs import Inputs
from parallelx.data.position import DataPosition
from parallelx.errors import ConfigError, UserError
from parallelx.models.spec import ModelSpec
from tests.data.samples import resolved, save_text_model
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


@pytest.mark.parametrize(("key", "fix"), [("add_eos_tokn", "spelling"), ("max_length", "task.seq_len")])
def test_an_argument_that_the_tokenizer_would_ignore_is_refused(inputs, key, fix):
    with pytest.raises(ConfigError, match=f"data.tokenizer.{key}.*{fix}"):
        inputs(tokenizer={key: 1}).batch(1, 16, labels=True)


@pytest.mark.parametrize("key", ["add_special_tokens", "eos_token"])
def test_an_argument_that_the_tokenizer_refuses_is_named(inputs, key):
    with pytest.raises(ConfigError, match=f"refuses data.tokenizer .*{key}"):
        inputs(tokenizer={key: 1}).batch(1, 16, labels=True)


def test_a_row_whose_first_text_is_blank_keeps_its_second(inputs, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"text": "", "other": ""}, {"text": "", "other": "two"}])
    assert first_row(inputs(pair="other").batch(1, 16, labels=True)) == b"two"


@pytest.mark.parametrize(("unknown", "is_told"), [("<mask>", True), ("<|im_end|>", False)])
def test_targets_that_the_tokenizer_cannot_write_are_counted(inputs, tmp_path, unknown, is_told):
    write_rows(tmp_path / "rows.jsonl", [{"text": f"a{unknown}"}, {"text": "ab"}])
    made = inputs(tokenizer={"unk_token": unknown})
    made.batch(2, 16, labels=True)
    assert ("1 of 2 rows teach the model to write its unknown token" in " ".join(made.notes())) == is_told


def test_a_template_that_cannot_be_read_is_named(inputs, tmp_path):
    with pytest.raises(UserError, match=r"data\.chat_template"):
        inputs(chat_template=str(tmp_path), shuffle=True).batch(1, 16, labels=True)


def test_a_short_file_of_texts_fills_the_batch(inputs):
    assert len(inputs().batch(3, 16, labels=True)["input_ids"]) == 3


def test_a_run_goes_through_all_prompts_and_resumes_among_them():
    spec = twin_spec("llama")
    stream = Inputs(spec, spec.meta_model(), DataConfig(name="prompts"), ["aa", "bb", "cc"], legible=True).stream(2, 8)
    first = next(stream.endless(DataPosition()))
    batches = first.batch, next(stream.endless(first.position)).batch
    assert [stream.encoder.decode(batch["input_ids"].flatten().tolist()) for batch in batches] == ["aabb", "ccaa"]


@pytest.mark.parametrize(("text", "stops"), [("Hello<|im_end|>", [258, 256]), ("Hello", 258)])
def test_a_base_model_that_learns_rendered_chats_stops_at_their_end_mark(tmp_path, text, stops):
    model = save_text_model(tmp_path / "base", eos_token_id=258)
    path = write_rows(tmp_path / "texts.jsonl", [{"text": text}])
    job, _ = resolved(model, path, name="text", tokenizer={"eos_token": "<mask>"})
    assert job.export.generation_config.eos_token_id == stops
