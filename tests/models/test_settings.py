"""A key under `model` is followed or refused."""

import pytest

from parallelx.config.compose import compose
from parallelx.errors import UserError
from parallelx.jobs.resolve import resolve_job
from tests.models.loading import saved_twin


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    saved_twin("gpt2", path := tmp_path_factory.mktemp("gpt2"))
    return path


@pytest.fixture
def resolved(folder, tmp_path):
    def resolve(overrides):
        config, _ = compose(["task=forward", *overrides.replace("FOLDER", str(folder)).split()])
        notes = []
        return resolve_job(config, tmp_path, tmp_path, notes)[0].model, notes

    return resolve


TWIN = "model=auto model.size=tiny model.dimensions.model_type"


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (f"{TWIN}=llama model.dimensions.hiden_size=8", r"Did you mean model\.dimensions\.hidden_size"),
        (f"{TWIN}=gemma3 model.dimensions.text_config.hiden_size=8", r"text_config\.hiden_size is not a key"),
        ("model=gpt2 model.size=tiny model.dimensions.n_layers=2", "n_layers is not a key"),
        ("model=FOLDER model.dimensions.n_layer=1", r"Set model\.config\.n_layer in its place"),
        ("model=gpt2 model.name_or_path=FOLDER model.dimensions.n_layer=1", "is for random weights"),
        ("model=FOLDER model.revision=v2", "is a folder"),
        ("model=FOLDER model.config.dtype=bfloat16", "Set dtype=bfloat16"),
    ],
)
def test_a_key_that_would_do_nothing(resolved, overrides, words):
    with pytest.raises(UserError, match=words):
        resolved(overrides)


def test_a_presets_own_dimensions_and_old_names_are_taken(resolved):
    assert resolved("model=gpt2 model.name_or_path=FOLDER")[0].pretrained
    spec, _ = resolved(f"{TWIN}=llama model.dimensions.rope_theta=77.0")
    assert spec.config.rope_parameters["rope_theta"] == 77


def test_an_overridden_end_token_reaches_generate(resolved):
    assert resolved("model=FOLDER model.config.eos_token_id=9")[0].meta_model().generation_config.eos_token_id == 9


@pytest.mark.parametrize("task", ["forward", "train", "finetune task.steps=1", "checkpoint", "hybrid"])
def test_random_weights_stand_in_only_for_inference(resolved, task):
    overrides = f"model=llama-68m model.name_or_path=FOLDER/.. task={task}"
    if task == "forward":
        spec, notes = resolved(overrides)
        assert not spec.pretrained and "the weights are random" in notes[0]
    else:
        with pytest.raises(UserError, match="random_if_unavailable does not apply"):
            resolved(overrides)
