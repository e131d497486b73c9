"""A run's optimizer is replayed as it was built, with its own state, and its step counts are state too."""

import importlib.util

import pytest
import torch

from parallelx.verdict.record.history import ReplaySchedule
from parallelx.verdict.record.tensor_file import sample_of
from tests.finetune.test_run import plain_run
from tests.helpers import check, failed_checks, passed
from tests.planted.tools import after_step, steps_taken
from tests.verdict.optimizers import OwnCount, adamw_8bit

# The model's matrices have fewer than 4,096 elements.
_8_BIT = "optimizer._target_=bitsandbytes.optim.AdamW8bit optimizer.min_8bit_size=512"
breadth = pytest.mark.breadth


@pytest.fixture
def tune_8bit(tune, monkeypatch):
    if not importlib.util.find_spec("bitsandbytes"):
        pytest.skip("bitsandbytes is not installed")
    # On import, it asks the hub for a kernel.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return lambda overrides: tune(f"{_8_BIT} {overrides}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("parallel=single", "parallel=dp2"),
        pytest.param("parallel=dp2 parallel.zero=1", "parallel=pp2", marks=breadth),
    ],
)
def test_8_bit_adamw_is_verified_throughout_and_resumes(tune_8bit, chat_model, tmp_path, first, second):
    same = f"task.dropout=false data.shuffle=false task.verify_every=5 hydra.run.dir={tmp_path}/run"
    passed(tune_8bit(f"{first} {same} task.steps=6"))
    result = passed(tune_8bit(f"{second} {same} task.steps=9"))
    expected, _ = plain_run(chat_model, lambda weights: adamw_8bit(weights, lr=3e-3, min_8bit_size=512), 9)
    assert result.output["losses"] == pytest.approx(expected, rel=1e-3)
    assert check(result, "restored state").passed and check(result, "optimizer state").passed


def head_moves_too_far_in_step_5(model):
    taken = steps_taken()
    after_step(lambda _: model.lm_head.weight.mul_(1.001), lambda: taken() == 5)


def count_reset_in_step_4(model):
    taken = steps_taken()
    after_step(
        lambda optimizer: optimizer.state[model.model.norm.weight].update(step=torch.zeros(())), lambda: taken() == 4
    )


@breadth
def test_a_wrong_update_under_8_bit_adamw_fails(tune_8bit):
    result = tune_8bit(f"task.steps=5 patch={__name__}.head_moves_too_far_in_step_5")
    assert failed_checks(result)["weights"] in ("lm_head.weight", "model.embed_tokens.weight")


@breadth
def test_8_bit_adamw_trains_an_adapter(tune_8bit):
    passed(tune_8bit("adapter=lora dtype=bfloat16 task.steps=5 optimizer.min_8bit_size=64"))


@pytest.mark.slow
def test_a_step_count_that_is_reset_between_verifications_fails(tune):
    result = tune(f"task.steps=7 patch={__name__}.count_reset_in_step_4")
    assert failed_checks(result) == {"optimizer state": "step.model.norm.weight"}


@breadth
@pytest.mark.parametrize("name", ["Lion", "Annealed optimizer.power=0.5"])
def test_other_optimizers_pass_at_a_later_verification(tune, name):
    passed(tune(f"task.steps=6 optimizer._target_=tests.verdict.optimizers.{name}"))


@breadth
def test_stochastic_rounding_is_never_a_failure(tune):
    result = tune("task.steps=3 optimizer._target_=tests.verdict.optimizers.RoundsAtRandom")
    assert result.verdict == "unsupported" and "draws random numbers" in result.reason


@pytest.mark.slow
def test_a_count_that_the_optimizer_keeps_on_itself_survives_a_stop(tune, chat_model, tmp_path):
    same = f"optimizer._target_={OwnCount.__module__}.OwnCount task.dropout=false data.shuffle=false"
    passed(tune(f"{same} task.steps=2 hydra.run.dir={tmp_path}/run"))
    result = passed(tune(f"{same} task.steps=5 hydra.run.dir={tmp_path}/run"))
    expected, _ = plain_run(chat_model, lambda weights: OwnCount(weights, lr=3e-3), 5)
    assert result.output["losses"] == pytest.approx(expected, rel=1e-5)


def test_an_optimizer_without_a_rate_is_refused(tune):
    result = tune("task.steps=1 optimizer._target_=transformers.Adafactor optimizer.lr=null")
    assert (result.verdict, result.traceback) == ("error", None) and "Set task.lr" in result.reason


def one_element_outside_the_sample_moves(model):
    weight = model.lm_head.weight
    sampled = sample_of(torch.arange(weight.numel()), ReplaySchedule(range(1), ()).sample_size)
    missed = min(set(range(weight.numel())) - set(sampled.tolist()))
    after_step(lambda _: weight.view(-1)[missed].add_(0.01))


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_new_setups_first_update_is_checked_on_every_element(job, tmp_path, optimizer):
    model = "model=gpt2 model.size=tiny model.config.vocab_size=2000"
    same = f"{model} task=finetune optimizer={optimizer} hydra.run.dir={tmp_path}/run"
    if optimizer == "adamw":
        passed(job(f"{same} task.steps=1"))
    result = job(f"{same} task.steps=2 patch={__name__}.one_element_outside_the_sample_moves")
    assert failed_checks(result)["weights"] == "transformer.wte.weight"


def dropout_forgets_its_mode(model):
    torch.nn.Dropout.forward = lambda self, values: torch.nn.functional.dropout(values, self.p)


@pytest.mark.slow
def test_an_evaluation_between_verifications_runs_as_theirs_does(tune):
    same = "task.steps=5 task.eval_every=4 data.eval_path=${data.path} adapter=lora adapter.dropout=0.5"
    same += " task.padding_free=true"
    results = [passed(tune(f"{same} {patch}")) for patch in ("", f"patch={__name__}.dropout_forgets_its_mode")]
    assert results[0].output["eval_losses"] == results[1].output["eval_losses"]
