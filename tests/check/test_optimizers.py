"""A script's optimizer is replayed as the script built it."""

import importlib.util

import pytest

from tests.helpers import failed_checks, passed
from tests.planted.scripts import Script

_ADAMW = "optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)\n"
_8_BIT = "import bitsandbytes\noptimizer = bitsandbytes.optim.AdamW8bit(model.parameters(), lr=1e-3)\n"
_ZERO_1 = (
    "import bitsandbytes\nfrom torch.distributed.optim import ZeroRedundancyOptimizer\n"
    "kind = bitsandbytes.optim.AdamW8bit\n"
    "optimizer = ZeroRedundancyOptimizer(list(model.parameters()), kind, lr=1e-3, betas=(0.9, 0.99))\n"
)
_LOOP = "for batch in loader():\n    train(batch)\n"


@pytest.fixture(autouse=True)
def _offline_bitsandbytes(monkeypatch):
    """On import, bitsandbytes asks the hub for a kernel."""
    if not importlib.util.find_spec("bitsandbytes"):
        pytest.skip("bitsandbytes is not installed")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.mark.slow
def test_trainers_8_bit_adamw_passes_with_its_embeddings_in_32_bits(tmp_path):
    edit = ("    use_cpu=True,\n", "    use_cpu=True,\n    optim='adamw_bnb_8bit',\n")
    result = Script("trainer.py", "python", edit=edit).check(tmp_path)
    assert passed(result) and "optimizer state" in {check.name for check in result.checks}


@pytest.mark.breadth
@pytest.mark.parametrize("optimizer", [_8_BIT, _ZERO_1], ids=["DDP", "ZeRO 1"])
def test_8_bit_adamw_passes_on_two_ranks(optimizer, tmp_path):
    assert passed(Script("ddp.py", edit=(_ADAMW, optimizer)).check(tmp_path))


@pytest.mark.breadth
def test_8_bit_adamw_on_flat_shards_is_refused_by_name(tmp_path):
    edit = ("torch.optim.AdamW(", "__import__('bitsandbytes').optim.AdamW8bit(")
    result = Script("fsdp1.py", edit=edit).check(tmp_path)
    assert result.verdict == "unsupported" and "AdamW8bit quantises its state" in result.reason


@pytest.mark.breadth
def test_8_bit_adamw_passes_when_it_starts_from_saved_state(checked):
    resume = """
other = bitsandbytes.optim.AdamW8bit((twin := small_model()).parameters(), lr=1e-3)
for weight in twin.parameters():
    weight.grad = torch.randn_like(weight)
other.step()
optimizer.load_state_dict(other.state_dict())
"""
    assert passed(checked(_8_BIT + resume + _LOOP))


@pytest.mark.slow
def test_an_optimizer_whose_step_reads_the_global_model_is_unsupported(checked):
    script = """
class Reading(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight -= (0.01 if weight is model.lm_head.weight else 0.1) * weight.grad
optimizer = Reading(model.parameters(), {"lr": 0.1})
"""
    result = checked(script + _LOOP)
    assert result.verdict == "unsupported" and "reads `lm_head` of a global model" in result.reason


@pytest.mark.breadth
def test_the_scripts_own_optimizer_keeps_its_constructors_arguments_and_its_marks_on_parameters(checked):
    script = """
class Scaled(torch.optim.Optimizer):
    def __init__(self, weights, factor=1.0):
        super().__init__(weights, {"lr": 0.1})
        self.factor, self.skipped = factor, {id(model.lm_head.weight)}
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            if id(weight) not in self.skipped:
                weight -= 0.1 * self.factor * getattr(weight, "boost", 1) * weight.grad
model.model.norm.weight.boost = 3
optimizer = Scaled(model.parameters(), factor=0.5)
"""
    assert passed(checked(script + _LOOP))


@pytest.mark.breadth
def test_a_step_count_that_is_reset_between_steps_fails(checked):
    result = checked(f"{_LOOP}    optimizer.state[model.lm_head.weight]['step'].zero_()\n")
    assert "optimizer state" in failed_checks(result)


@pytest.mark.breadth
def test_a_wrong_update_under_8_bit_adamw_fails(checked):
    hook = "optimizer.register_step_post_hook(lambda *_: model.lm_head.weight.data.mul_(0.999))\n"
    assert failed_checks(checked(_8_BIT + hook + _LOOP)) == {"weights": "lm_head.weight"}


@pytest.mark.breadth
def test_an_optimizer_that_rounds_at_random_neither_passes_nor_fails(checked):
    script = """
class Random(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.grad = (weight.grad * 256 + torch.rand_like(weight)).floor() / 256
        super().step()
optimizer = Random(model.parameters(), lr=0.1)
"""
    result = checked(script + _LOOP)
    assert result.verdict == "unsupported" and "Random draws random numbers" in result.reason
