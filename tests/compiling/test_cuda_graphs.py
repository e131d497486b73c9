import json

import pytest
import torch

from parallelx.parallel.comm.group import Clock
from tests.helpers import passed

REPLAYED = "compile=aot_eager patch=tests.compiling.replays.as_cudagraphs measure.baseline=false"
ONE_LAYER = "model.config.num_hidden_layers=1"


def seen_by(result):
    return json.loads((result.folder / "replays0.json").read_text())


@pytest.mark.slow
def test_decoding_replays_one_recording_and_frees_it_before_the_group(tiny):
    overrides = "parallel=tp2 task=generate task.cache=static measure.repeats=2"
    result = passed(tiny(f"@llama {REPLAYED} {ONE_LAYER} {overrides}"))
    seen = seen_by(result)
    assert seen["recordings"] == 1 < seen["replays"]
    assert seen["overlapped_calls"] > 0
    assert seen["alive_at_the_end"] == 0
    assert "collective_seconds" not in result.metrics


@pytest.mark.slow
def test_accumulated_gradients_and_earlier_outputs_survive_a_replay(tiny):
    result = passed(tiny(f"@llama {REPLAYED} {ONE_LAYER} task=train task.accumulate=2 task.steps=2"))
    assert seen_by(result)["replays"] >= 8


def test_a_dynamic_cache_is_refused_by_name(tiny):
    result = tiny("gpt2 compile=cudagraphs task=generate")
    assert result.verdict == "unsupported"
    assert "task.cache=static" in result.reason


@pytest.mark.parametrize("is_capturing", [False, True])
def test_the_clock_never_synchronises_inside_a_capture(monkeypatch, is_capturing):
    waits = []
    monkeypatch.setattr(torch.cuda, "synchronize", waits.append)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing)
    clock = Clock(torch.device("cuda"))
    clock.running = True
    clock.now()
    assert len(waits) == (not is_capturing)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "overrides",
    [
        "compile=cudagraphs task=generate task.cache=static",
        "compile=inductor task=generate task.cache=static",
        "compile=cudagraphs task=train task.accumulate=2",
    ],
)
def test_real_graphs(tiny, overrides):
    layout = "tp2" if torch.cuda.device_count() > 1 else "single"
    result = passed(tiny(f"@llama {ONE_LAYER} device=cuda parallel={layout} measure.repeats=2 {overrides}"))
    assert not any("CUDA graph" in note for note in result.notes)
