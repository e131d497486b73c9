"""When a pipeline builds a new schedule, which all of its stages must do together."""

import torch
import transformers

from parallelx.parallel.pipeline.schedule import PipelineSchedule
from tests.parallelize.scripts import assert_same_step, on_ranks, rows, small, split


def counting_builds():
    builds, build = [], PipelineSchedule._build
    PipelineSchedule._build = lambda *call: (builds.append(None), build(*call))[1]
    return builds


@on_ranks("pp2")
def test_a_schedule_serves_shorter_rows_until_most_of_its_messages_are_padding(layout):
    plain, builds = small(), counting_builds()
    model = split(plain, layout)
    for length, expected in [(12, 1), (9, 1), (11, 1), (13, 2), (4, 3)]:
        assert_same_step(model, plain, rows(length=length))
        assert len(builds) == expected, length


@on_ranks("pp4")
def test_all_stages_build_anew_when_only_the_decoders_rows_get_longer(layout):
    torch.manual_seed(0)
    sizes = {"vocab_size": 67, "d_model": 16, "d_ff": 16, "d_kv": 4, "num_heads": 2, "num_layers": 4}
    config = transformers.T5Config(decoder_start_token_id=0, dropout_rate=0, **sizes)
    plain, builds = transformers.T5ForConditionalGeneration(config), counting_builds()
    model = split(plain, layout)
    for length in (6, 14):
        assert_same_step(model, plain, rows() | {"labels": rows(length=length)["labels"]})
    assert len(builds) == 2
