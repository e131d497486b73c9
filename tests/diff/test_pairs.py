"""Each planted difference is named with its place and cause, and rounding, layout and naming are none."""

import pytest

from tests.planted.pairs import models, rollouts, runs

pytestmark = pytest.mark.slow


def _judge(module, name, folder):
    pair = (module.DIFFERENT | module.EQUAL)[name]
    result = pair.diff(folder)
    assert pair.is_right(result), (result.verdict, result.reason, result.notes, result.traceback)


@pytest.mark.sample(
    *("rope theta", "stop token", "no start token", "a space in the template", "a new norm, scaled"),
    *("keys of a compiled model", "merged with another alpha", "a quantised copy of other weights"),
    *("experts in bfloat16", "keys without effect", "merged in float16, and given first", "IA3, merged"),
    *("a slight adapter that was not merged", "a slight adapter, merged with twice its alpha"),
)
@pytest.mark.parametrize("name", [*models.DIFFERENT, *models.EQUAL])
def test_two_models(name, tmp_path):
    _judge(models, name, tmp_path)


@pytest.mark.sample(
    *("a mean of means in bfloat16", "a preference loss that depends on the split", "Adam for AdamW"),
    *("a resume that restarts the data", "a resume that drops the optimizer", "packed and padded", "TRL's DPO"),
    *("batch norm under two splits", "rows without targets", "a NaN in A", "a NaN in both"),
)
@pytest.mark.parametrize("name", [*runs.DIFFERENT, *runs.EQUAL])
def test_two_runs(name, tmp_path):
    _judge(runs, name, tmp_path)


@pytest.mark.sample(
    "a slight temperature", "a temperature, top-k and top-p", "an ignored adapter", "one token", "bfloat16"
)
@pytest.mark.parametrize("name", [*rollouts.DIFFERENT, *rollouts.EQUAL])
def test_rollouts(name, tmp_path):
    _judge(rollouts, name, tmp_path)
