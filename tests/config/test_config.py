import re

import pytest

from parallelx.config.compose import CONF, compose
from parallelx.config.schema import Config
from parallelx.errors import ConfigError
from tests.helpers import ROOT


def problems(overrides):
    with pytest.raises(ConfigError) as refusal:
        compose(overrides.split())
    return refusal.value.problems


@pytest.mark.parametrize("path", sorted(CONF.glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}={path.stem}")
def test_every_config_composes(path):
    config, _ = compose([f"{path.parent.name}={path.stem}"], sweep=True)
    if path.parent.name != "experiment":
        assert getattr(config, path.parent.name).name == path.stem


def test_every_problem_is_listed_at_once_with_a_fix():
    found = problems(
        "model=gtp2 parallel.tensr=2 dtype=bf16 task.steps=many batch_size=2 data=text parallel.data=100000"
    )
    expected = [
        "Did you mean model=gpt2?",
        "Did you mean parallel.tensor?",
        "task.steps=many should be a valid integer",
        "Did you mean dtype=bfloat16?",
        "Did you mean task.batch_size?",
        "one machine runs at most 64",
        "Set data.path",
    ]
    assert len(found) == len(expected)
    assert all(any(text in problem for problem in found) for text in expected)


@pytest.mark.parametrize(
    ("overrides", "text"),
    [
        ("parallel.tensor=0", "greater than or equal to 1"),
        ("parallel.tensor=true", "valid integer"),
        ("parallel.zero=4", "less than or equal to 3"),
        ("parallel=pp2 parallel.stage_layers=[4]", "has 2 pipeline stages"),
        ("paralel=tp2", "Did you mean parallel?"),
        ("hardware=h100 hardware.memory_gb=2", "leaves nothing"),
        ("hardware=measured hardware.tflops=5", "times this machine"),
        ("parallel=auto", "Set parallel.devices"),
        ("model=auto", "Set model.name_or_path"),
        ("model=gpt2,bert", "Add -m"),
        ("gpt2", "key=value"),
        ("task.prompts=[]", "at least 1 item"),
        ("task.prompts='${HOME}'", "cannot be resolved"),
        ("data=text data.path=nowhere.txt", "does not exist"),
        ("data=text data.path=~nobody-here/rows.txt", "does not exist"),
        pytest.param("data=text data.path=" + "long" * 2000, "does not exist", id="a long path"),
        pytest.param("model=" + "long" * 2000, "does not exist", id="a long model"),
        ("data.shuffle=true", "data=synthetic reads no file"),
        ("data=prompts data.pair=second", "data=prompts reads no file"),
        ("data=chat data.path=. data.pair=second", "data.pair"),
        ("data=text data.path=. data.subset=en", "data.subset"),
    ],
)
def test_a_mistake_is_named(overrides, text):
    assert text in " ".join(problems(overrides))


def test_the_limit_on_tokens_counts_the_length_that_the_job_would_use():
    chat = "task=train task.steps=10000 task.batch_size=32 data=chat data.path=org/name"
    assert "327,680,000 tokens" in " ".join(problems(chat))
    compose([*chat.split(), "task.seq_len=128"])
    # The new tokens are generated before and after training, and not in every step.
    compose(["task=hybrid", "task.steps=100000", "task.max_new_tokens=1000"])
    assert "task.max_length" in " ".join(problems("task=generate task.batch_size=100 task.max_length=10000000"))


def test_model_config_keys_need_no_plus_and_allow_one():
    config, _ = compose(["model=gpt2-classifier", "model.config.n_layer=2", "+model.config.pad_token_id=3"])
    assert (config.model.config["n_layer"], config.model.config["pad_token_id"]) == (2, 3)


def test_the_docs_name_every_key():
    pages = [(ROOT / "docs" / f"{name}.md").read_text() for name in ("configuration", "data", "backends")]
    words = set(re.findall(r"\w+", " ".join(pages)))
    sections = Config().model_dump()
    keys = {*sections, *(key for section in sections.values() if isinstance(section, dict) for key in section)}
    assert keys - words == set()
