"""The layouts that a search compares, those that it lists, and the advice that comes of them."""

import itertools
import re

import pytest

from parallelx.config.schema import Layout
from parallelx.jobs.perf.estimating import layouts
from parallelx.jobs.perf.estimating.forecast import Forecast
from parallelx.jobs.perf.estimating.memory import MemoryBudget
from parallelx.jobs.reporting.tables import candidate_rows
from parallelx.result import Candidate, Result
from parallelx.utils import progress
from tests.perf.test_prediction import unplanned

TRAINING = "gpt2 task=train task.batch_size=32 task.seq_len=64 device=cuda dry_run=true"


@pytest.mark.sample("fsdp2")
@pytest.mark.parametrize("name", ["fsdp2", "fsdp2_pp2"])
def test_a_layout_gets_the_fastest_of_all_settings_that_fit(name):
    job, meta_model = unplanned("model=gpt2 task=train task.batch_size=32 task.seq_len=64 hardware=h100")
    layout = Layout.from_name(name)
    plan = layouts.Drafts(meta_model, job.workload.example).plan(layout)
    estimate = layouts.Estimator(job, meta_model, 0).for_layout(layout, plan)
    settings = [
        estimate(microbatches, {"activation_checkpointing": recomputes, "accumulate": parts})
        for microbatches, recomputes, parts in itertools.product([2, 4, 8, 16], [False, True], [1, 2, 4, 8, 16])
    ]
    peaks = [max(group.peak_bytes for group in each.memory) for each in settings]
    for limit in set(peaks):
        best = layouts.best_settings(layout, job.config.task, 32, estimate, MemoryBudget(limit, None, ""))
        assert best.seconds == min(each.seconds for each, peak in zip(settings, peaks, strict=True) if peak <= limit)


def test_a_long_search_says_how_far_it_is(monkeypatch):
    job, meta_model = unplanned("model=gpt2 task=train task.batch_size=1")
    reports = []
    monkeypatch.setattr(progress, "_listener", reports.append)
    total = len(Forecast(job, meta_model, process_bytes=0, on_cluster=False).candidates(8, None))
    assert f"comparing layouts of 8 devices: 25 of {total}" in reports


def test_a_long_list_has_the_best_of_each_kind():
    def candidate(name, status, seconds):
        return Candidate(name, layouts.chosen_keys(Layout.from_name(name)), status, 1, seconds)

    alike = [candidate(f"fsdp{size}_tp2", "fits", 1 + size / 100) for size in range(3, 23)]
    # The shortlist comes first in a result, whatever its predicted time.
    first = [candidate("fsdp2_tp2", "unverified", 1), candidate("dp4_pp2", "fits", 4)]
    last = [candidate("dp2_tp4", "fits", 2), candidate("dp2_pp4", "fits", 3), candidate("dp8", "too large", 1)]
    rows = candidate_rows(Result("unverified", candidates=first + alike + last))
    assert [row[0] for row in rows[1:]] == ["fsdp2_tp2", "dp2_tp4", "dp2_pp4", "dp8"]


def test_the_advice_is_the_choice_of_auto_and_can_be_added_to_the_command(tiny):
    job = f"{TRAINING} device_memory_gb=0.008"
    (advice,) = re.findall(r"would fit: (.*)\.$", "\n".join(tiny(f"{job} parallel=cp2").notes), re.MULTILINE)
    chosen = tiny(f"{job} parallel=auto parallel.devices=2")
    assert chosen.candidates[0].task, "No layout should fit with the job's own settings."
    assert advice.replace(" parallel.context=1", "") == chosen.output["overrides"]
    assert tiny(f"{job} parallel=cp2 {advice}").prediction == chosen.prediction


@pytest.mark.breadth
def test_a_dry_run_in_which_nothing_fits_names_the_choice_of_auto_on_more_devices(tiny):
    job = f"{TRAINING} device_memory_gb=0.004 parallel=auto"
    result = tiny(f"{job} parallel.devices=1")
    assert (result.verdict, result.candidates[0].status) == ("unverified", "too large")
    assert "overrides" not in result.output
    ((devices, advice),) = re.findall(r"would fit on (\d+) devices.*: (.*)\.$", "\n".join(result.notes), re.MULTILINE)
    assert advice == tiny(f"{job} parallel.devices={devices}").output["overrides"]
