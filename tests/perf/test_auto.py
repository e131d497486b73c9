from pathlib import Path

import pytest

from parallelx.config.schema import Config, Layout
from parallelx.jobs.handoff import Surveyed
from parallelx.jobs.perf.estimating.search import choose_layout
from parallelx.result import Candidate, Result
from parallelx.utils.ownership import Ledger
from tests.helpers import passed

MESHES = {"dp2": (2, 1, 1), "tp2": (1, 2, 1), "pp2": (1, 1, 2)}


def search(seconds, *, verdicts=None, timing_valid=True):
    """The cost model's order is that of MESHES. Runs are made up from `seconds` and `verdicts`."""
    config = Config(parallel=Layout(auto=True, devices=2))
    candidates = [
        Candidate(name, dict(zip(("data", "tensor", "pipeline"), sizes, strict=True)), "fits", 1, 1.0)
        for name, sizes in MESHES.items()
    ]

    def run(chosen, _):
        name = chosen.parallel.name
        verdict = (verdicts or {}).get(name, "pass") if chosen.verify else "unverified"
        return Result(verdict, metrics={"step_seconds": seconds[name], "timing_valid": timing_valid}, work=name)

    return choose_layout(config, Surveyed(config, candidates, {}, [], None, []), Path(), run)


def test_the_fastest_that_passes_is_chosen():
    seconds = {"dp2": 3, "tp2": 2, "pp2": 1}
    assert search(seconds).work == "pp2"
    result = search(seconds, verdicts={"pp2": "fail"})
    assert (result.verdict, result.work) == ("pass", "tp2")
    assert "pp2 was rejected, with the verdict fail" in result.notes[0]


def test_nothing_is_recommended_if_nothing_passes():
    result = search({"dp2": 1, "tp2": 2, "pp2": 3}, verdicts={"dp2": "error", "tp2": "fail", "pp2": "unsupported"})
    assert result.verdict == "fail"
    assert "overrides" not in result.output


def test_invalid_timing_ranks_nothing_and_says_so():
    result = search({"dp2": 3, "tp2": 2, "pp2": 1}, timing_valid=False)
    assert result.work == "dp2"
    assert "invalid" in result.notes[0]
    assert not any(candidate.measured_seconds for candidate in result.candidates)


@pytest.mark.slow
def test_auto_leaves_one_result_whose_overrides_can_be_pasted(tiny):
    auto = "gpt2 task=forward parallel=auto parallel.devices=2 parallel.candidates=2 measure.repeats=1"
    result = passed(tiny(auto, "measure.baseline=false"))
    assert {candidate.name for candidate in result.candidates} == {"dp2", "fsdp2", "tp2", "pp2"}
    assert list(result.folder.rglob("result.json")) == [result.folder / "result.json"]
    assert Result.load(result.folder).candidates == result.candidates
    # Only a log that the job claims is redacted.
    assert result.folder / "logs/survey.log" in Ledger(result.folder, "job").owned(["logs/*"])
    pasted = tiny(f"gpt2 task=forward dry_run=true {result.output['overrides']}")
    assert pasted.config["parallel"] | {"candidates": 2} == result.config["parallel"]


def test_a_wrong_patch_fails_under_auto(tiny):
    result = tiny("gpt2 task=forward parallel=auto parallel.devices=2 parallel.tensor=2 patch=tests.planted.jobs.nan")
    assert result.verdict == "fail"
    assert [candidate.name for candidate in result.candidates] == ["tp2"]


@pytest.mark.slow
def test_a_dry_run_lists_what_is_too_large_and_what_is_invalid(job):
    result = job(
        "model=llama-7b model.weights=random model.config.num_hidden_layers=2 device=cuda device_memory_gb=6 "
        "task=train dry_run=true parallel=auto parallel.devices=4"
    )
    status = {candidate.name: candidate.status for candidate in result.candidates}
    assert (result.verdict, status["dp4"], status["pp4"]) == ("unverified", "too large", "invalid")
    assert result.metrics["predicted_peak_memory_bytes"] <= 6e9
    assert "measures nothing" in result.notes[-1]


def test_auto_is_refused_if_no_layout_fits(tiny):
    result = tiny("gpt2 parallel=auto parallel.devices=1 device_memory_gb=0.01")
    assert (result.verdict, "No layout" in result.reason) == ("unsupported", True)
