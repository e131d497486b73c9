"""A program written against a release keeps working. names.yaml lists what the released docs and conf/ show."""

import inspect
from pathlib import Path

import pytest
import yaml
from hydra.utils import get_object

import parallelx
from parallelx.config.schema import Config
from tests.helpers import ROOT, check, command, passed, torchrun

EXTENSION = Path(__file__).parent / "extension"
NAMES = yaml.safe_load((Path(__file__).parent / "names.yaml").read_text())


@pytest.mark.parametrize("path", NAMES["objects"])
def test_a_name_imports_and_takes_its_arguments(path):
    found = get_object(path)
    if arguments := NAMES["objects"][path]:
        inspect.signature(found).bind(**dict.fromkeys(arguments))


def test_every_config_key_is_there_with_its_default():
    def flat(values, prefix=""):
        for key, value in values.items():
            yield from flat(value, f"{prefix}{key}.") if isinstance(value, dict) and value else [(prefix + key, value)]

    released = dict(flat(NAMES["config"]))
    now = dict(flat(Config.model_validate(NAMES["config"]).model_dump(mode="json")))
    assert {key: now[key] for key in released} == released


def test_every_choice_of_every_group_is_there():
    missing = [
        f"{group}/{name}"
        for group, names in NAMES["groups"].items()
        for name in names
        if not (ROOT / "conf" / group / f"{name}.yaml").exists()
    ]
    assert not missing


@pytest.mark.slow
def test_the_report_takes_its_flags(tmp_path):
    _, usage = command("report --help", tmp_path)
    assert [flag for flag in NAMES["report flags"] if flag not in usage] == []


@pytest.mark.slow
def test_a_training_script_runs(tmp_path):
    assert torchrun(2, EXTENSION / "script.py", tmp_path).count("still works") == 6


def test_a_task_and_a_backend_from_outside_run(tiny, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXTENSION)
    overrides = f"model.size=tiny parallel=tp2 task=last_logits wandb.mode=disabled hydra.run.dir={tmp_path}/own"
    assert check(passed(parallelx.run(overrides=overrides.split(), config_dir=str(EXTENSION / "conf"))), "last").passed
    result = passed(tiny("gpt2 parallel=dp2 task=train dtype=float16 backend._target_=last_logits.Averaging"))
    assert "It stepped AdamW." in result.notes
    assert check(result, "own check").passed
