"""A sample of the everyday scripts that benchmarks/faults.py runs whole, and what the user can do about a finding."""

import pytest

from parallelx.check.faults import option_for
from tests.helpers import passed
from tests.planted.everyday import CORRECT, FAULTY

pytestmark = pytest.mark.slow


def _checked(script, folder, *flags, dtype="float32"):
    if not script.can_run:
        pytest.skip(f"{script.needs} is not installed")
    return script.check(folder, dtype, *flags)


@pytest.fixture(autouse=True)
def _offline_bitsandbytes(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.mark.sample(
    "trained through .forward",
    "LoRA by patched*",
    "a penalty*",
    "a VAE",
    "SFT with QLoRA",
    "gradients sent*",
    "local SGD*",
)
@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_script_gets_no_fail(name, tmp_path):
    result = _checked(CORRECT[name], tmp_path)
    assert CORRECT[name].is_right(result), result.reason


@pytest.mark.sample(
    "the collator*",
    "a mask of ones*",
    "a new optimizer*",
    "a wrong backward on*",
    "*under torch.compile",
    "the usual compute_loss*",
)
@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_gets_one_diagnosis_and_passes_once_it_is_accepted(name, tmp_path):
    script = FAULTY[name]
    result = _checked(script, tmp_path)
    assert script.is_right(result), result.reason
    option = f"--accept {option_for(script.fault)}"
    # A loss in a kernel cannot be read.
    if option in result.reason:
        accepted = _checked(script, tmp_path, *option.split())
        assert accepted.verdict == "partial" if "loss itself" in " ".join(result.notes) else passed(accepted)
        assert any("was accepted" in note for note in accepted.notes)
