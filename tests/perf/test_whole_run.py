"""A dry run's tokens, utilisation, time and checkpoint, each against a count that owes it nothing."""

from types import SimpleNamespace
from unittest import mock

import pytest
from safetensors.torch import load_file

from parallelx.jobs.handoff import Sealed, Trial
from parallelx.jobs.perf.estimating import speed
from parallelx.jobs.perf.estimating.forecast import Forecast
from parallelx.jobs.perf.estimating.totals import step_tokens
from parallelx.jobs.phases import rank
from parallelx.jobs.phases.cost import verdict_cost
from parallelx.jobs.reporting.terminal import show_result
from parallelx.verdict.reference.budget import ReferenceBudget
from tests.data.samples import resolved, save_text_model
from tests.finetune.samples import write_rows
from tests.perf.test_prediction import unplanned

LAYERS, WIDTH, INNER, VOCABULARY = 2, 256, 512, 1000
LLAMA = (
    "model=auto model.weights=random model.dimensions.model_type=llama model.dimensions.num_attention_heads=4 "
    f"model.dimensions.num_hidden_layers={LAYERS} model.dimensions.hidden_size={WIDTH} "
    f"model.dimensions.intermediate_size={INNER} model.dimensions.vocab_size={VOCABULARY} "
    "dtype=bfloat16 hardware=h100 dry_run=true"
)


def test_tokens_utilisation_and_time_are_those_counted_by_hand(job, capsys):
    result = job(
        f"{LLAMA} task=finetune task.steps=90000 task.verify_every=30000 task.batch_size=8 task.seq_len=128 "
        "task.activation_checkpointing=true parallel=dp2"
    )
    metrics, tokens = result.metrics, 8 * 128
    step = metrics["predicted_step_seconds"]
    assert metrics["predicted_tokens_per_second"] * step == pytest.approx(tokens)
    weights = LAYERS * (4 * WIDTH * WIDTH + 3 * WIDTH * INNER) + WIDTH * VOCABULARY
    flops = tokens * (6 * weights + 12 * LAYERS * WIDTH * 128)
    assert metrics["predicted_mfu"] == pytest.approx(flops / step / (2 * 989e12), rel=0.01)
    assert metrics["predicted_training_seconds"] == pytest.approx(90000 * step)
    # Steps 30,000 and 60,000 are verified too. The last step is among those that every run pays for.
    verifying = metrics["predicted_verdict_steps"] + 2 * metrics["predicted_verdict_later_steps"]
    assert metrics["predicted_run_seconds"] / step == pytest.approx(90000 + verifying, abs=1.5)
    show_result(result)
    screen = capsys.readouterr().out
    for words in ("a step of 1,024 tokens", "% of peak FLOP/s", "90,000 steps in", "a checkpoint takes 20.9 MiB"):
        assert words in screen


def test_the_measured_flops_leave_out_the_gradients_of_frozen_weights():
    def flops(overrides):
        job, _ = unplanned(f"model=gpt2 task=train device=cpu dry_run=false measure.repeats=1 {overrides}")
        trial = Trial(Sealed(job), "", "", ReferenceBudget("cpu", "float32"))
        with mock.patch.object(rank, "configure_torch"):
            return rank.time_plain(trial, None, Sealed(SimpleNamespace(measurement=rank.Measurement()))).open().flops

    assert flops("adapter=lora adapter.r=1") / flops("") == pytest.approx(2 / 3, rel=0.05)


@pytest.mark.parametrize("pack", [False, True])
def test_the_padding_of_the_users_rows_is_not_counted(tmp_path, pack):
    save_text_model(tmp_path / "model")
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "a" * 20}, {"text": "b" * 14}])
    job, _ = resolved(tmp_path / "model", rows, batch_size=2, seq_len=24, name="text", pack=pack)
    assert job.workload.example["input_ids"].numel() > 40
    # A token for each byte, and one that starts each text.
    assert step_tokens(job) == 21 + 15


def test_a_dry_run_does_not_draw_all_of_a_long_runs_batches():
    job, _ = unplanned("model=gpt2 task=train task.steps=500")
    assert len(job.workload.batches) == 500
    assert len(set(map(id, job.workload.batches))) < 10


@pytest.mark.sample("*sgd*")
@pytest.mark.parametrize(
    "overrides",
    [
        "gpt2 task=finetune task.steps=1 optimizer=sgd",
        "gpt2 task=finetune task.steps=1 parallel=tp2",
        "gpt2 task=train task.steps=1 task.save=true dtype=bfloat16 parallel=pp2",
        "gpt2 task=checkpoint dtype=bfloat16",
        "resnet34 task=finetune task.steps=1",
        "smollm2 task=finetune task.steps=1 adapter=lora dtype=bfloat16 parallel=fsdp2",
        "smollm2 task=train task.steps=1 task.save=true adapter=lora",
    ],
)
def test_the_checkpoint_has_the_predicted_bytes(tiny, overrides):
    predicted = tiny(f"{overrides} dry_run=true").metrics["predicted_checkpoint_bytes"]
    folder = tiny(f"{overrides} verify=false").folder
    checkpoint = folder / ("checkpoints/step-1" if "finetune" in overrides else "model")
    files = [path for path in checkpoint.rglob("*.safetensors") if path.stem != "generators"]
    assert predicted == sum(tensor.nbytes for path in files for tensor in load_file(path).values())


def test_verifying_takes_more_steps_on_a_processor_that_is_faster_in_16_bits():
    job, meta_model = unplanned(f"{LLAMA.replace('hardware=h100', 'device=cpu')} task=finetune task.steps=8")
    forecast = Forecast(job, meta_model, process_bytes=0, on_cluster=False)
    job.plan = forecast.plan()
    prediction = forecast.predict(job.plan)

    def steps(measure):
        with mock.patch.object(speed, "measured_once", side_effect=measure):
            return verdict_cost(job, meta_model, forecast, prediction).steps

    even = steps(lambda facts, _: [1e11, 3e10, 5e-6])
    assert steps(lambda facts, _: [4e11 if "bfloat16" in facts else 1e11, 3e10, 5e-6]) > 2 * even
    # Without a cache to write to, nothing is measured.
    assert steps(PermissionError) == even
