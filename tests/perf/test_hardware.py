"""Predictions for a cluster that is not at hand."""

import pytest

from parallelx.jobs.reporting.baseline import compare_with_baseline
from parallelx.jobs.reporting.ranking import group_results
from parallelx.result import DISTURBED
from tests.reporting.samples import make_result

LLAMA = "model=llama-7b model.weights=random task=train dtype=bfloat16 task.seq_len=2048 dry_run=true hardware=h100"


@pytest.mark.slow
def test_a_dry_run_predicts_a_plausible_speed_that_a_slow_link_lowers(job):
    fast, slow = (
        job(f"{LLAMA} parallel=fsdp16 task.batch_size=32 {more}").metrics
        for more in ("", "hardware.inter_node_gb_per_s=1")
    )
    utilisation = fast["predicted_tokens_per_second"] * 6 * 6.7e9 / (16 * 989e12)
    assert 0.2 < utilisation < 0.65
    assert slow["predicted_step_seconds"] > 2 * fast["predicted_step_seconds"]


@pytest.mark.slow
def test_the_search_accumulates_keeps_tensor_groups_in_a_node_and_leaves_room(job):
    result = job(f"{LLAMA} parallel=auto parallel.devices=4 hardware.devices_per_node=2 task.batch_size=128")
    best = result.candidates[0]
    assert best.overrides in result.output["overrides"]
    assert any(each.status == "fits" and each.task.get("accumulate", 1) > 1 for each in result.candidates)
    assert best.predicted_peak_bytes <= (85 - 3) * 1e9
    assert max(candidate.layout.get("tensor", 1) for candidate in result.candidates) == 2


def test_a_disturbed_timing_from_an_earlier_release_is_neither_ranked_nor_a_regression():
    disturbed = make_result(step_seconds=5)
    disturbed.notes = [f"{DISTURBED}."]
    (group,) = group_results([disturbed])
    assert not group.ranked
    assert not compare_with_baseline([group], [make_result()], tolerance=0.1).regressions
