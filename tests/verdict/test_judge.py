"""The judge by itself, on records that a model in this process makes. It has no ranks to split it."""

import copy

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from parallelx.result import Check, Result
from parallelx.verdict.findings import Diverged, Findings, RandomModel
from parallelx.verdict.judge import run_judge
from parallelx.verdict.record.step import Call, StepRecord
from parallelx.verdict.reference.budget import ReferenceBudget
from parallelx.verdict.reference.model import Mode, ReferenceModel
from parallelx.verdict.reference.reference import Reference

CONFIG = LlamaConfig(vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
TOKENS = torch.randint(32, (2, 6), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": TOKENS, "labels": TOKENS}


def plain_model(change=None):
    torch.manual_seed(0)
    model = LlamaForCausalLM(CONFIG)
    if change:
        model.model.layers[0].mlp.register_forward_hook(lambda module, _, output: change(module, output))
    return model


def judged(folder, work, model):
    def build(precision):
        dtype = precision.dtype or torch.float32
        return ReferenceModel(copy.deepcopy(model).to(dtype), None, dtype, precision, budget, folder)

    budget = ReferenceBudget("cpu", "float64")
    return run_judge(Reference(build, torch.float32, torch.float32, budget, folder), work)


def judged_step(folder, actual, plain):
    loss = actual(**BATCH).loss
    loss.backward()
    gradients = {name: parameter.grad.clone for name, parameter in actual.named_parameters()}
    record = StepRecord(3, [Call(BATCH, Mode(training=True), loss=loss.item())], gradients)
    return judged(folder, lambda judge: judge.step(record), plain)


def test_a_step_passes_and_a_wrong_backward_fails_at_the_first_parameter_that_it_reaches(tmp_path):
    def steeper(_, output):
        return output + 0.01 * (output - output.detach())

    assert judged_step(tmp_path, plain_model(), plain_model()).passed
    gradients, loss = judged_step(tmp_path, plain_model(steeper), plain_model()).checks
    assert loss.passed and (gradients.passed, gradients.step) == (False, 3)
    assert gradients.where == "model.layers.0.mlp.down_proj.weight"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda _, output: output + torch.randn_like(output), RandomModel),
        (lambda _, output: output * torch.inf, Diverged),
    ],
)
def test_what_the_plain_model_does_too_is_no_failure(tmp_path, change, cause):
    findings, result = judged_step(tmp_path, plain_model(change), plain_model(change)), Result("pass")
    findings.conclude(result)
    assert isinstance(findings.undecided, cause) and result.verdict == "unsupported"
    assert not judged_step(tmp_path, plain_model(change), plain_model()).passed


def test_drawing_numbers_that_change_nothing_excuses_no_fault(tmp_path):
    plain = plain_model(lambda _, output: output + 0 * torch.randn_like(output))
    assert not judged_step(tmp_path, plain_model(lambda _, output: output * 1.01), plain).passed


def test_an_evaluation_is_judged_in_its_own_mode(tmp_path):
    def by_mode(module, output):
        return output if module.training else 9 * output

    call = Call(BATCH, Mode(training=False), loss=plain_model(by_mode).eval()(**BATCH).loss.item())
    for plain, passes in ((plain_model(by_mode), True), (plain_model(), False)):
        assert judged(tmp_path, lambda judge: judge.evaluation_loss(call, None, 1, 1.0), plain).passed == passes


def test_findings_keep_the_first_failure_and_prefer_a_step_that_decided():
    findings = Findings()
    findings.add(Check("loss", True, 0.0, 2.0, decided=False), 1)
    findings.add(Check("loss", True, 0.0, 1e-6), 2)
    assert [(check.step, check.decided) for check in findings.checks] == [(2, True)]
    for step in (3, 4):
        findings.add(Check("loss", False, float(step), 1e-6, "here"), step)
    assert [check.detail for check in findings.checks] == ["in step 3"]
