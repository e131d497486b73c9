"""A bad row of rollouts is named by its line, and a file reads the same however it was saved."""

import gzip
import json

import pytest

from parallelx.diff.rollouts.rows import read_rollouts
from parallelx.errors import UserError
from tests.planted.pairs.models import model

ROW = {"prompt_ids": [1, 5], "completion_ids": [6, 7], "logprobs": [-0.5, 0]}


@pytest.fixture(scope="module")
def gpt2():
    return model("gpt2", n_positions=8)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"logprobs": [-0.5]}, "2 completion_ids and 1 logprobs"),
        ({"logprobs": [None, -1]}, r"logprobs\[0\] is None"),
        ({"logprobs": [-1, float("-inf")]}, r"logprobs\[1\] is -inf"),
        ({"logprobs": [0.6, 0.1]}, "not logits, probabilities or losses"),
        ({"prompt_ids": []}, "prompt_ids is empty"),
        ({"prompt_ids": "Hello"}, "prompt_ids is not a list"),
        ({"prompt_ids": [1] * 8}, "needs 9 positions"),
        ({"completion_ids": [6, -100]}, r"completion_ids\[1\] is -100"),
        ({"completion_ids": [6, 272]}, "tokens are 0 to 271"),
    ],
)
def test_a_bad_row(tmp_path, gpt2, change, words):
    (path := tmp_path / "rows.jsonl").write_text(f"{json.dumps(ROW)}\n\n{json.dumps(ROW | change)}\n")
    with pytest.raises(UserError, match=f"rows.jsonl, line 3: .*{words}"):
        read_rollouts(path, gpt2)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("rows.jsonl", f"{json.dumps(ROW)}\r\n".encode("utf-8-sig")),
        ("rows.jsonl", json.dumps(ROW | {"prompt_ids": [1.0, 5.0]}).encode("utf-16")),
        ("rows.jsonl.gz", gzip.compress(json.dumps(ROW).encode())),
        ("rows.json", json.dumps([ROW]).encode()),
    ],
    ids=["a byte order mark", "UTF-16, with ids as floats", "gzip", "an array"],
)
def test_a_file_as_people_save_it(tmp_path, gpt2, name, data):
    (tmp_path / name).write_bytes(data)
    (rollout,), _ = read_rollouts(tmp_path / name, gpt2)
    assert [rollout.prompt, rollout.completion, rollout.logprobs] == list(ROW.values())
