"""The command's refusals, what it tells W&B, and its figures against plain transformers'."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from parallelx.config.schema import ModelConfig
from parallelx.diff import model as named
from parallelx.diff.cli import main
from parallelx.diff.findings import Differences
from parallelx.diff.models.compare import compare_models
from parallelx.diff.models.inputs import Text
from parallelx.result import Result
from tests.planted.pairs import diff, models, run_diff

TEXT = "A private sentence about the harbour at Vardø."


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("rows.jsonl empty", "a model and then its rollouts"),
        ("empty missing.jsonl", "There is no file missing.jsonl"),
        ("empty weights.safetensors", "give its folder"),
        ("checked checked", "Check again with --keep-record"),
        ("empty empty --temperature=0.7", "--temperature is for rollouts"),
        ("empty empty third", "third is one argument too many"),
        ("empty empty --out=checked", "is not a diff's result"),
    ],
)
def test_a_wrong_request(tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    for folder in ("empty", "checked"):
        (tmp_path / folder).mkdir()
    for file in ("rows.jsonl", "weights.safetensors"):
        (tmp_path / file).touch()
    Result("pass", config={"task": {"name": "check"}}).save(tmp_path / "checked")
    assert main(arguments.split()) == 2 and words in capsys.readouterr().err
    assert Result.load(tmp_path / "checked").verdict == "pass"


@pytest.mark.slow
def test_unrelated_models_are_refused(tmp_path):
    status, screen = run_diff(
        tmp_path, *(models.saved(tmp_path / each, models.model(each)) for each in ("gpt2", "llama"))
    )
    assert status == 2 and "A is a gpt2 model and B a llama one" in screen


@pytest.mark.slow
def test_the_users_text_stays_out_of_wandb(tmp_path):
    result = diff(tmp_path, *models.DIFFERENT["activation"].make(tmp_path), "--text", TEXT, "--wandb=offline")
    sent = b"".join(each.read_bytes() for each in (tmp_path / "compared/wandb").rglob("*") if each.is_file())
    assert "A private" in " ".join(result.notes) and b"config.hidden_act" in sent and b"A private" not in sent


@pytest.mark.slow
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_quantised_copys_figures_are_plain_transformers(tmp_path, monkeypatch, is_streamed):
    monkeypatch.setattr(named, "_MOST_WHOLE_BYTES", 0 if is_streamed else 2**32)
    folders = [tmp_path / each for each in models.EQUAL["4 bits, stored as float32"].make(tmp_path)]
    a, b = (named.NamedModel.open(each.name, str(each), ModelConfig(), None, tmp_path / "scratch") for each in folders)
    compare_models(a, b, Text([TEXT * 4]), found := Differences())

    exact, quantised = map(AutoModelForCausalLM.from_pretrained, folders)
    ids = models.tokenizer()(TEXT * 4, return_tensors="pt")["input_ids"]

    def divergence(weights):
        own, other = (torch.func.functional_call(exact, each, ids).logits[0].log_softmax(-1) for each in ({}, weights))
        return (own.exp() * (own - other)).sum(-1).mean().item()

    assert found.passed and found.metrics["kl"] == pytest.approx(divergence(quantised.state_dict()), rel=1e-3)
    assert len(found.output["harm"]) == 14
    names = {each["module"]: f"{each['module']}.weight" for each in found.output["harm"]}
    true = {module: divergence({name: quantised.get_parameter(name)}) for module, name in names.items()}
    assert next(iter(true)) == max(true, key=true.get)
    for each in found.output["harm"]:
        least, most = (0.999, 1.001) if each["measured"] else (1 / 3, 3)
        assert least < each["harm"] / true[each["module"]] < most
