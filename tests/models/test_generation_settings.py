"""A checkpoint's generation settings are followed, or a note says which are not."""

import json

import pytest
from transformers import GenerationConfig

from parallelx.config.schema import TaskConfig
from parallelx.models.generation_settings import generation_notes
from tests.helpers import passed
from tests.models.loading import saved_twin


@pytest.fixture
def notes(tmp_path):
    def of(settings, config=None, **task):
        (tmp_path / "config.json").write_text(json.dumps(config or {}))
        return " ".join(generation_notes(GenerationConfig(**settings), tmp_path, TaskConfig(**task), 20))

    return of


def test_settings_that_are_followed_get_no_note(notes):
    assert notes({"num_beams": 1, "do_sample": False, "repetition_penalty": 1.3, "eos_token_id": [1, 2]}) == ""
    assert notes({"do_sample": True, "temperature": 0.6}, sample=True, temperature=0.6) == ""


def test_settings_that_the_task_replaces_are_named_with_their_overrides(notes):
    said = notes({"do_sample": True, "temperature": 0.6, "max_length": 64})
    assert "set task.sample=true task.temperature=0.6 task.max_length=64." in said


def test_settings_in_a_config_that_transformers_passes_over_are_named(notes):
    assert "In config.json, min_length=9 is not followed" in notes({}, {"min_length": 9, "top_k": 50})


@pytest.mark.slow
def test_an_old_checkpoint_with_beams_runs_with_its_other_settings_and_a_note(job, tmp_path):
    folder = tmp_path / "source"
    saved_twin("gpt2", folder)
    (folder / "generation_config.json").unlink()
    old = {"num_beams": 4, "num_return_sequences": 2, "no_repeat_ngram_size": 1}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | old))
    result = passed(job(f"model=auto model.name_or_path={folder} parallel=tp2 task=generate"))
    assert all(len(set(row)) == len(row) for row in result.output["token_ids"])
    assert any("num_beams=4, num_return_sequences=2 are not followed" in note for note in result.notes)
