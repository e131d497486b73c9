"""A sample of the scripts that benchmarks/faults.py runs whole."""

import importlib.util

import pytest

from tests.helpers import check, passed
from tests.planted import everyday
from tests.planted.scripts import CORRECT, FAULTY, IN_ENGINES

pytestmark = pytest.mark.slow


@pytest.mark.sample("DDP-*", "FSDP*", "DTensor-*", "ZeRO 3-*", "parallelize*", "Trainer*")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("DDP", "float16"),
        ("FSDP 1, original parameters", "bfloat16"),
        pytest.param("FSDP2", "bfloat16", marks=pytest.mark.versions),
        ("DTensor", "float32"),
        ("ZeRO 0", "bfloat16"),
        ("ZeRO 3", "bfloat16"),
        ("parallelize pp2", "float32"),
        ("Trainer with LoRA", "bfloat16"),
        ("SFTTrainer", "float32"),
    ],
)
def test_a_correct_script_passes(name, dtype, tmp_path):
    if name == "SFTTrainer" and not importlib.util.find_spec("trl"):
        pytest.skip("TRL does not run on the lowest versions")
    # One starts cold, so that the hooks go in as each library is imported.
    result = passed(CORRECT[name].check(tmp_path, dtype, cold=name == "FSDP2"))
    assert {"first weights", "outputs", "loss", "gradients", "weights", "replicas"} <= {c.name for c in result.checks}
    assert (result.coverage.replayed_steps, result.config["dtype"], len(result.ranks)) == ([1, 2, 3], dtype, 2)
    assert any("Dropout was off" in note for note in result.notes)
    assert not any("outside" in note for note in result.notes)
    assert not list(tmp_path.glob("checkpoint*.pt")) and not list(tmp_path.glob("checkpoints/*"))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("no_sync on the last micro-batch", "float32"),
        ("no zero_grad under an outside loss", "bfloat16"),
        ("gradients are summed", "bfloat16"),
        ("zero_grad before each backward", "float32"),
        ("torch's clipping under FSDP 1", "float32"),
        ("the optimizer is made too early", "float32"),
        ("no DistributedSampler", "float32"),
        ("rotary frequencies after to_empty", "float32"),
    ],
)
def test_a_fault_gets_its_diagnosis(name, dtype, tmp_path):
    result = FAULTY[name].check(tmp_path, dtype)
    assert FAULTY[name].is_right(result), result.reason
    assert "\nFix: " in result.reason


@pytest.mark.parametrize("name", ["transformers' FSDP with tied embeddings", "ZeRO 2 under float16 autocast"])
def test_faults_in_engines_are_caught(name, tmp_path):
    script, dtype = IN_ENGINES[name]
    result = script.check(tmp_path, dtype)
    assert script.is_right(result), result.reason


def test_a_mean_of_means_fails_with_its_size_unless_it_is_accepted(tmp_path):
    script = FAULTY["the usual FSDP2 loop"]
    result = script.check(tmp_path)
    assert script.is_right(result) and "31 to 46 target tokens" in result.reason and "off by 17" in result.reason
    assert not check(result, "gradients").passed and check(result, "outputs").passed
    accepted = passed(script.check(tmp_path, "float32", "--accept-mean-of-means"))
    assert any("was accepted" in note for note in accepted.notes)


def test_every_fault_can_be_put_into_its_script(tmp_path):
    for script in [*FAULTY.values(), *everyday.FAULTY.values(), *(script for script, _ in IN_ENGINES.values())]:
        name = script.line.split()[0]
        assert name in script.command(tmp_path)
        compile((tmp_path / name).read_text(), name, "exec")
