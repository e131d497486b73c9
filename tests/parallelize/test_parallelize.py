"""`parallelx.parallelize` in scripts that torchrun starts."""

import re

import pytest
import torch
import transformers

from tests.helpers import ROOT, torchrun


@pytest.mark.slow
def test_the_example_in_the_docs_trains_and_saves(tmp_path):
    example = re.search(r"<!-- example -->\n```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[1]
    (tmp_path / "train.py").write_text(example)
    loss = float(re.search(r"loss (\S+)", torchrun(4, "train.py", tmp_path, "tp2_pp2"))[1])
    torch.manual_seed(0)
    tokens = torch.randint(101, (6, 16))
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "trained")
    assert saved(tokens, labels=tokens).loss.item() == pytest.approx(loss, abs=1e-3)
    assert loss < 4


@pytest.mark.slow
@pytest.mark.sample("dp2_tp2")
@pytest.mark.parametrize("layout", ["dp2_tp2", "fsdp2_pp2"])
def test_the_grpo_example_raises_its_reward(tmp_path, layout):
    screen = torchrun(4, str(ROOT / "examples/grpo.py"), tmp_path, layout)
    rewards = [float(each) for each in re.findall(r"reward (\S+)", screen)]
    assert rewards[0] < 0.6 and rewards[-1] > 0.9
