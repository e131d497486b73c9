"""The float64 logits from one forward, beside those that plain `generate` decodes."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from parallelx.tasks.one_pass import DECODED_STEPS, can_take_one_pass, logits_in_one_pass, stands_for_decoding

PROMPTS = {
    "input_ids": torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]]),
    "attention_mask": torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]]),
}


def runs(**settings):
    """The logits of the one pass, and those decoded in float64 and float32."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    narrow = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=99, eos_token_id=None, **sizes, **settings))
    wide = copy.deepcopy(narrow).double()
    options = {"max_new_tokens": 10, "return_dict_in_generate": True, "output_logits": True}
    outputs = [model.generate(**PROMPTS, **options) for model in (wide, narrow)]
    tokens = outputs[0].sequences[:, 4:].tolist()
    one_pass = logits_in_one_pass(wide, lambda batch, **own: wide.generate(**batch, **own), PROMPTS, tokens)
    return one_pass, *(torch.stack(output.logits, 1) for output in outputs)


def test_one_pass_gives_the_decoded_logits():
    one_pass, decoded, narrow = runs()
    torch.testing.assert_close(one_pass, decoded, rtol=0, atol=1e-9)
    assert stands_for_decoding(one_pass, decoded[:, :DECODED_STEPS], narrow)


def test_a_long_text_is_decoded_since_one_pass_takes_its_length_squared():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=1))
    assert [can_take_one_pass(model, PROMPTS, [[1] * count] * 2) for count in (20, 600)] == [True, False]


def test_positions_that_depend_on_the_length_are_decoded():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    one_pass, decoded, narrow = runs(rope_parameters=rope, max_position_embeddings=8)
    assert not stands_for_decoding(one_pass, decoded[:, :DECODED_STEPS], narrow)


@pytest.mark.parametrize("factor", [1 + 2e-5, torch.nan])
def test_a_later_step_that_departs_is_not_taken_for_rounding(factor):
    one_pass, decoded, narrow = runs()
    narrow[:, -1] *= factor
    assert not stands_for_decoding(one_pass, decoded[:, :DECODED_STEPS], narrow)
