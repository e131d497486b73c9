"""A kept record opens in later releases, is refused by name once it is damaged, and is never lost in silence."""

import json
import shutil
import sys

import pytest

from parallelx.check.kept import sampling_probe
from parallelx.check.run import remove_earlier_result
from parallelx.diff.findings import Differences
from parallelx.diff.runs.compare import compare_runs
from parallelx.diff.runs.record import Record
from parallelx.errors import UserError
from parallelx.result import Result
from tests.helpers import ROOT
from tests.planted.pairs.runs import settable
from tests.planted.scripts import check

STORED = ROOT / "tests/promises/stored/record-1"


@pytest.fixture
def record(tmp_path):
    return shutil.copytree(STORED / "whole", tmp_path / "record")


def test_records_of_format_1_are_compared():
    found, result = Differences(), Result("pass")
    compare_runs([STORED / "whole", STORED / "mean-of-means"], found)
    found.conclude(result)
    assert [each["kind"] for each in result.output["differences"]] == ["weights of the targets", "gradients"]


def test_tensors_are_still_sampled_as_format_1_has_them():
    assert Record.load("A", STORED / "whole").run.probe == sampling_probe()


def _flip_a_bit(data):
    return data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("tensors.bin", _flip_a_bit, "tensors.bin is damaged"),
        ("tensors.bin", lambda data: data[:100], "tensors.bin is damaged"),
        ("record.json", lambda data: data[:100], "record.json is damaged"),
        ("record.json", lambda data: data.replace(b'"lr": 0.0005', b'"lr": 0.0006'), "record.json is damaged"),
        ("record.json", lambda data: data.replace(b'"format": 1', b'"format": 2'), "format 2, from a later release"),
        ("record.json", lambda _: b"[]", "no format number"),
    ],
)
def test_damage_is_refused_by_name(record, file, change, words):
    (record / file).write_bytes(change((record / file).read_bytes()))
    with pytest.raises(UserError, match=words):
        Record.load("A", record)


def test_an_index_that_was_formatted_anew_is_whole(record):
    index = record / "record.json"
    index.write_text(json.dumps(json.loads(index.read_bytes()), indent=2).replace("\n", "\r\n"), "utf-8-sig")
    assert Record.load("A", record).run == Record.load("A", STORED / "whole").run


def test_a_record_is_replaced_only_by_another_and_only_if_it_is_alone(record):
    with pytest.raises(UserError, match="Pass --keep-record"):
        remove_earlier_result(record.parent)
    (record / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="Choose another --out"):
        remove_earlier_result(record.parent, keeps_record=True)
    (record / "notes.txt").unlink()
    remove_earlier_result(record.parent, keeps_record=True)
    assert not record.exists() and Record.load("A", record.with_name("earlier-record"))


@pytest.mark.slow
def test_skipping_past_the_end_is_told_and_saves_nothing(tmp_path):
    result = check([sys.executable, *settable(tmp_path, save=3)[1:]], tmp_path, "--skip=5", "--keep-record")
    assert result.verdict == "error" and "after 3 unwatched steps. Lower --skip" in result.reason
    assert not (tmp_path / "state.pt").exists()
