"""Overrides and presets as people write them."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from parallelx.api.cli.usage import completions, help_text
from parallelx.config.compose import compose
from parallelx.config.keys import all_keys
from parallelx.config.overrides import lenient
from parallelx.config.schema import Layout
from parallelx.errors import ConfigError


def config_of(*overrides, **options):
    return compose(list(overrides), **options)[0]


def refusal(*overrides, **options):
    with pytest.raises(ConfigError) as raised:
        compose(list(overrides), **options)
    return str(raised.value)


@pytest.mark.parametrize("name", ["fsdp2_tp2", "dp4_zero1", "tp2_cp2", "fsdp4_replicas2", "cp2_ep2_tp2_sp_pp2", "tp3"])
def test_any_layout_name_is_a_preset(name):
    assert config_of(f"parallel={name}", "parallel.microbatches=3").parallel == Layout.from_name(name).model_copy(
        update={"microbatches": 3}
    )


@pytest.mark.parametrize("name", ["fsdp2_tp2_tp2", "fdsp2_tp2", "tp0"])
def test_a_wrong_layout_name_is_not_answered_with_another_algorithm(name):
    assert "Did you mean" not in (text := refusal(f"parallel={name}"))
    assert "once with its size" in text


@pytest.mark.parametrize(
    ("typed", "prompts"),
    [
        ("1.10", ["1.10"]),
        ("007", ["007"]),
        ("true", ["true"]),
        ("[1.10, 1e3,'a, b',it's]", ["1.10", "1e3", "a, b", "it's"]),
        ("Où est (le) café?", ["Où est (le) café?"]),
        ("[INST] hello", ["[INST] hello"]),
        ("[INST] hi [/INST]", ["[INST] hi [/INST]"]),
        ("[${oc.env:NOT_SET,abc}, 1]", ["abc", "1"]),
        ("f(x) = 2", ["f(x) = 2"]),
        ("{a:1}", ["{a:1}"]),
        ('"a, b"', ["a, b"]),
        (r"a\,b", ["a,b"]),
    ],
)
def test_a_prompt_stays_as_typed(typed, prompts):
    assert config_of(f"task.prompts={typed}").task.prompts == prompts


@pytest.mark.slow
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.text("aé中 ()[]{}'\"=#&~+1.", min_size=1, max_size=8).map(lambda text: f"x{text}y"))
@example("1.10")
def test_any_folder_name_stays_as_typed(name):
    assert compose([f"hydra.run.dir={name}"])[1].hydra.run.dir == name


@pytest.mark.parametrize("name", ["données (2).txt", "[draft] notes.txt", "a, b.txt", "it's.txt"])
def test_a_path_works_as_typed_from_home(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / name).write_text("hello")
    assert config_of("data=text", f"data.path=~/{name}").data.path == str(tmp_path / name)
    assert config_of("model=~/été [1]").model.name_or_path == str(tmp_path / "été [1]")


@pytest.mark.parametrize("typed", ['["a?" "b"]', '["Say hi", "x]'])
def test_a_list_with_a_stray_quote_is_refused(typed):
    assert "Quote text" in refusal(f"task.prompts={typed}")


def test_sweeps_over_text_stay_sweeps():
    assert lenient(["patch=null,a.b", "task.prompts=choice(a,b)"]) == ["patch=null,a.b", "task.prompts=choice(a,b)"]
    assert lenient(["data.path=é.txt,1.10,null"]) == ["data.path='é.txt','1.10',null"]


@pytest.fixture
def presets(tmp_path):
    folder = tmp_path / "mes présets [1]"

    def save(name, content):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(folder)

    return save


def test_a_preset_may_be_yml_and_is_gone_with_its_folder(presets):
    presets("task/base.yml", "\ufeffdefaults: [train]\r\nsteps: 7\r\n")
    presets("task/mine.yml", "defaults: [base]")
    folder = presets(
        "experiment/x.yml",
        "# @package _global_\ndefaults:\n- override /task: mine\n- override /parallel: fsdp2_tp2\nseed: 5",
    )
    config = config_of("experiment=x", config_dir=folder)
    assert (config.task.name, config.task.steps, config.seed, config.parallel.name) == ("train", 7, 5, "fsdp2_tp2")
    assert "does not exist" in refusal("task=mine")


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("mine.yaml", "steps: 7\nlr: 1\n  clip: 2\n", "mine.yaml, line 3"),
        ("mine.yml", "steps: 7\n\tlr: 1\n", "mine.yml, line 2"),
        ("mine.yaml", "steps: 7\nsteps: 8\n", "line 2"),
        ("mine.yaml", "steps: 7".encode("utf-16"), "UTF-8"),
        ("mine.yaml", "- 7", "holds a list"),
    ],
)
def test_a_broken_preset_is_named_with_its_line(presets, name, content, text):
    folder = presets(f"task/{name}", content)
    assert text in refusal("task=train,mine", config_dir=folder, sweep=True)
    assert config_of("task=train", config_dir=folder).task.steps == 3


def test_help_gives_every_key_a_meaning():
    text = " ".join(help_text().split())
    for key in (key for key in all_keys() if key.name.count(".") < 2):
        assert key.meaning, key.name
        assert key.name in text and key.meaning.split()[-1] in text


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("parallelx para", ["parallel.", "parallel="]),
        ("parallelx parallel.te", ["parallel.tensor="]),
        ("parallelx model=gpt2 dtype=b", ["dtype=bfloat16"]),
        ("parallelx -m parallel=tp2,pp", ["parallel=tp2,pp2", "parallel=tp2,pp4"]),
        ("parallelx ch", ["check"]),
        ("parallelx data.path=", []),
    ],
)
def test_completion(line, words):
    assert completions(line) == words
