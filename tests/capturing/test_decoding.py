"""Jobs that decode with a captured step, and those that must not."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, StaticLayer
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

from parallelx.backends.capturing.program import Program
from parallelx.tasks.generate import Generate
from tests.helpers import check, failed_checks, passed, tensors

TIMED = "task=generate task.max_new_tokens=10 measure.repeats=1 measure.baseline=false"


def said(result):
    return re.findall(r"The decoding step is (.*)\.", (result.folder / "logs" / "rank0.log").read_text())


def is_captured(result):
    return [line.split(",")[0] for line in said(result)] == ["captured"]


@pytest.mark.parametrize(("window", "can_capture"), [(None, True), (12, True), (4, False)])
def test_tokens_and_logits_are_those_of_plain_transformers(job, tmp_path, window, can_capture):
    """A Llama applies its config's window to the prompt only under a static cache."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=101, eos_token_id=None, initializer_range=0.3, sliding_window=window, **sizes)
    plain = AutoModelForCausalLM.from_config(config).eval()
    plain.save_pretrained(tmp_path / "model")
    result = passed(job(f"model=auto model.name_or_path={tmp_path}/model parallel=tp2 {TIMED} save_tensors=true"))
    saved = tensors(result)
    prompts = {name: saved[f"input.{name}"] for name in ("input_ids", "attention_mask")}
    expected = plain.generate(**prompts, max_new_tokens=10, return_dict_in_generate=True, output_logits=True)
    assert is_captured(result) == can_capture
    assert result.output["token_ids"] == expected.sequences[:, -10:].tolist()
    torch.testing.assert_close(saved["logits"], torch.stack(expected.logits, 1), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "@llama parallel=dp2_tp2 task.sample=true task.batch_size=3",
        "@mixtral parallel=tp2",
        "@gemma3_text parallel=tp2 model.config.sliding_window=11",
        "@llama parallel=tp2 adapter=lora shared_memory=false",
        "@llama parallel=tp2 compile=inductor model.config.num_hidden_layers=1",
    ],
)
def test_other_jobs_are_captured(tiny, overrides):
    assert is_captured(passed(tiny(f"{overrides} {TIMED}")))


def test_a_step_that_reads_a_value_runs_as_python(tiny):
    rope = "model.config.rope_parameters={rope_type:dynamic,factor:2.0,rope_theta:1e4}"
    (line,) = said(passed(tiny(f"@llama {rope} parallel=tp2 {TIMED}")))
    assert "reads a tensor's value" in line


@pytest.mark.slow
@pytest.mark.parametrize("model", ["@axk2", "@mimo_v2_flash"])
def test_a_model_that_a_static_cache_changes_keeps_its_dynamic_one(tiny, model):
    """The first breaks ties among positions in another way, and the second routes its padding elsewhere."""
    assert not said(passed(tiny(f"{model} parallel=tp2 {TIMED}")))


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["none", "aot_eager"])
def test_a_model_that_raises_on_a_static_cache_decodes_with_a_dynamic_one(tiny, compiler):
    model = "@falcon model.config.alibi=true model.config.num_hidden_layers=1"
    assert not is_captured(passed(tiny(f"{model} parallel=tp2 compile={compiler} {TIMED}")))


class WithOtherStaticCache(Generate):
    def observe(self, run):
        update = StaticLayer.update
        StaticLayer.update = lambda layer, keys, values, *args, **kwargs: update(layer, keys, values * 1.1)
        super().observe(run)


def test_a_static_cache_that_gives_other_logits_is_not_used(tiny):
    result = passed(tiny(f"@llama parallel=dp2 {TIMED} task._target_={__name__}.WithOtherStaticCache"))
    assert said(result) == ["not captured: a static cache gives other logits"]


class AsRemoteCode(Generate):
    def observe(self, run):
        if not run.is_reference:
            type(run.runner.model).__module__ = "transformers_modules.own"
        super().observe(run)


def test_remote_code_is_not_captured(tiny):
    assert not said(passed(tiny(f"@llama {TIMED} task._target_={__name__}.AsRemoteCode")))


def test_a_dynamic_cache_turns_it_off(tiny):
    assert not said(passed(tiny(f"gpt2 task.cache=dynamic {TIMED}")))


class WrongFromItsSecondRun(Generate):
    """A fault that the first proof cannot see."""

    def observe(self, run):
        original, runs = Program.run, []

        def wrong(program):
            original(program)
            runs.append(program)
            with torch.inference_mode():
                program.output.logits.mul_(1.01 if len(runs) > 1 else 1)

        Program.run = wrong
        super().observe(run)


def test_the_verdict_sees_a_wrong_captured_step(tiny):
    assert "logits" in failed_checks(tiny(f"@llama {TIMED} task._target_={__name__}.WrongFromItsSecondRun"))


def test_a_watched_run_drops_a_wrong_captured_step_before_it_is_timed(tiny):
    """In 16 bits the verdict hooks each module, so the model's own `forward` gives the checked logits."""
    result = tiny(f"@llama dtype=bfloat16 {TIMED} task._target_={__name__}.WrongFromItsSecondRun")
    assert check(result, "logits").passed
    assert "did not give the same bits" in said(result)[1]


class WithHiddenState(Generate):
    """A model that counts its steps where no attribute shows it."""

    def observe(self, run):
        forward, calls = GPT2MLP.forward, []

        def counting(module, hidden):
            calls.append(module)
            return forward(module, hidden) * (1 + len(calls) * (not run.is_reference) * 1e-2)

        GPT2MLP.forward = counting
        super().observe(run)


def test_hidden_state_is_not_frozen_into_the_step(tiny):
    result = tiny(f"gpt2 {TIMED} task._target_={__name__}.WithHiddenState")
    assert "logits" in failed_checks(result)
    assert "did not give the same bits" in said(result)[0]
