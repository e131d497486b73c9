import dataclasses
from pathlib import Path

import pytest
import torch

from parallelx.config.compose import compose
from parallelx.jobs.perf.estimating import probe
from parallelx.jobs.perf.estimating.layouts import Estimator
from parallelx.jobs.perf.estimating.memory import MemoryBudget
from parallelx.jobs.resolve import resolve_job
from parallelx.planning.plan import Plan
from parallelx.result import PredictedMemory


def unplanned(overrides):
    threads = torch.get_num_threads()
    config = compose(["model.size=tiny", "dry_run=true", "device=cuda", *overrides.split()])[0]
    try:
        return resolve_job(config, Path(), Path(), [])
    finally:
        torch.set_num_threads(threads)


def predicted(overrides):
    job, meta_model = unplanned(overrides)
    return Estimator(job, meta_model, 0).estimate(job.config.parallel, Plan()).memory[0]


@pytest.mark.parametrize("model", ["gpt2", "bert", "t5-small"])
def test_a_short_row_stretched_is_the_long_row(model, monkeypatch):
    job, meta_model = unplanned(f"model={model} task=train task.seq_len=48")
    (whole,) = probe.probe(job, meta_model)
    monkeypatch.setattr(probe, "_CHEAP_ACTIVATIONS", 0)
    (short,) = probe.probe(job, meta_model)
    saved = [run.trace.tensors.bytes[run.trace.tensors.saved].sum() for run in (whole, short)]
    assert saved[1] == pytest.approx(saved[0], rel=0.02)
    assert short.trace.flops.sum() == pytest.approx(whole.trace.flops.sum(), rel=0.02)


def test_the_cache_holds_a_key_and_a_value_for_every_layer_and_token():
    overrides = "model=gpt2 task=generate task.batch_size=3 task.seq_len=8 task.max_new_tokens=10"
    config = unplanned(overrides)[0].model.config
    assert predicted(overrides).cache_bytes == 2 * config.n_layer * 3 * (8 + 10) * config.n_embd * 4


def test_recomputing_and_accumulating_save_activations():
    plain, recomputed, accumulated = (
        predicted(f"model=gpt2 task=train task.batch_size=8 {more}").activations_bytes
        for more in ("", "task.activation_checkpointing=true", "task.accumulate=4")
    )
    assert recomputed < 0.7 * plain
    assert accumulated == pytest.approx(plain / 4, rel=0.05)


def test_a_model_that_cannot_be_traced_is_still_predicted_by_its_weights():
    job, meta_model = unplanned("model=gpt2 task=train")
    meta_model.transformer.ln_f.register_forward_hook(lambda *_: 1 / 0)
    estimator = Estimator(job, meta_model, 0)
    (memory,) = estimator.estimate(job.config.parallel, Plan()).memory
    assert memory.peak_bytes == pytest.approx(4 * memory.weights_bytes, rel=0.01)
    assert "ZeroDivisionError" in estimator.notes[0]


def test_ranks_on_one_machine_share_its_memory():
    four = [PredictedMemory(0, 4, 0, 0, 0, 0, 0, 0, process_bytes=10, peak_bytes=110)]
    machine = MemoryBudget(1000, 1, "")
    assert machine.needed(four) == 400
    assert dataclasses.replace(machine, count=None).needed(four) == 110


@pytest.mark.parametrize("layout", ["parallel=tp2_pp2", "parallel=fsdp2"])
def test_weights_and_optimizer_are_what_the_ranks_hold(tiny, layout):
    result = tiny(f"gpt2 {layout} task=train task.steps=1 verify=false device_memory_gb=100")
    groups = [group for group in result.prediction for _ in range(group.ranks)]
    for group, usage in zip(groups, result.ranks, strict=True):
        assert group.weights_bytes == pytest.approx(usage.parameter_bytes, rel=0.05)
        assert group.optimizer_bytes == pytest.approx(usage.optimizer_bytes, rel=0.05)
