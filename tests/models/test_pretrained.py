"""Real checkpoints from the hub."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers import passed


def test_gpt2_at_tp2_generates_the_plain_models_tokens(job):
    result = passed(job("model=gpt2 parallel=tp2"))
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    prompt = tokenizer("Hello, I'm a language model,", return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=20)[:, prompt.input_ids.shape[1] :]
    assert result.output["token_ids"] == expected.tolist()
    assert result.output["text"] == tokenizer.batch_decode(expected)
    assert all(rank.parameter_bytes <= 0.55 * result.metrics["model_parameter_bytes"] for rank in result.ranks)


@pytest.mark.slow
def test_t5_small_translates_at_tp2(job):
    result = passed(job("model=t5-small parallel=tp2", "task.prompts=['translate English to German: Thank you.']"))
    assert "Dank" in result.output["text"][0]
    assert result.metrics["block_share_without_gathered"] < 0.51
