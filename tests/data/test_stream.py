"""The order of the rows, their packing, and their classes."""

import dataclasses
import itertools

import pytest
import torch

from parallelx.config.schema import DataConfig
from parallelx.data.classes import fitted_to_classes
from parallelx.data.encoding import Encoder
from parallelx.data.position import DataPosition
from parallelx.data.sources import Source
from parallelx.data.stream import BatchStream, DataChanged
from parallelx.errors import Unsupported, UserError
from parallelx.models.whole import whole_model
from parallelx.planning.packing import refuse_unless_packable
from tests.helpers import twin_spec

LINES = [f"row {number}" + "." * (number % 7) for number in range(23)]


@pytest.fixture
def stream(tmp_path):
    def stream(lines=LINES, length=32, **options):
        (tmp_path / "rows.txt").write_text("\n".join(lines))
        data = DataConfig(name="text", path=str(tmp_path / "rows.txt"))
        return BatchStream(Encoder(twin_spec("llama"), data, length), Source.for_training(data), 4, **options)

    return stream


def rows_of(drawn):
    batches = [each.batch for each in drawn]
    return [tuple(row[mask.bool()].tolist()) for b in batches for row, mask in zip(*list(b.values())[:2], strict=True)]


@pytest.mark.parametrize("size", [200, 1e6])
def test_each_epoch_has_every_row_once_in_an_order_of_its_own(stream, size):
    in_order = rows_of(stream().once())
    rows = rows_of(itertools.islice(stream(shuffle_bytes=size).endless(DataPosition()), 12))
    assert sorted(rows[:23]) == sorted(rows[23:]) == sorted(in_order) and len(set(in_order)) == 23
    assert len({tuple(rows[:23]), tuple(rows[23:]), tuple(in_order)}) == 3
    assert rows_of(stream(shuffle_bytes=size, seed=1).once()) != rows[:23]


@pytest.mark.parametrize("packs_with", [None, 0])
def test_it_goes_on_from_any_position(stream, packs_with):
    options = {"shuffle_bytes": 200, "packs_with": packs_with}
    drawn = list(itertools.islice(stream(**options).endless(DataPosition()), 14))
    for before, expected in itertools.pairwise(drawn):
        found = next(stream(**options).endless(before.position))
        assert found.position == expected.position and found.batch["labels"].equal(expected.batch["labels"])
    with pytest.raises(DataChanged):
        next(stream(LINES[1:], **options).endless(drawn[0].position))


def test_rows_that_are_cut_or_have_nothing_to_learn_are_counted(stream):
    *_, last = stream(["a", "short", "exactly 10", "one too many"], length=10).once()
    assert (last.position.rows_read, last.position.rows_cut, last.position.rows_without_targets) == (4, 1, 1)
    with pytest.raises(UserError, match="has a label, or a target token"):
        next(stream(["a", "b"]).endless(DataPosition()))


@pytest.mark.parametrize("packs_with", [None, 0])
@pytest.mark.parametrize("shuffle_bytes", [0, 1e6])
def test_epochs_are_counted_exactly_although_whole_batches_have_nothing_to_learn(stream, shuffle_bytes, packs_with):
    made = stream([*"abcdefghijklmnopqrstuvwxyz", *LINES[:9]], 12, shuffle_bytes=shuffle_bytes, packs_with=packs_with)
    epochs = [each.position.epoch for each in itertools.islice(made.endless(DataPosition()), 60)]
    for whole in range(1, 6):
        assert made.batches_in(whole) == epochs.index(whole)
    assert made.batches_in(2.5) == epochs.index(2) + -(-epochs.count(2) // 2)
    assert made.batches_in(1000) == pytest.approx(1000 * made.batches_in(32) / 32, abs=1)


@torch.no_grad()
def test_packing_changes_no_documents_loss(stream):
    model = whole_model(twin_spec("llama"), torch.float32)

    def total(drawn):
        return sum(model(**each.batch, use_cache=False).loss * each.batch["labels"].ne(-100).sum() for each in drawn)

    packed = list(stream(packs_with=0).once())
    assert len(packed) == 2 and total(packed).item() == pytest.approx(total(stream().once()).item(), rel=1e-5)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "mixtral"])
def test_these_keep_documents_apart(kind):
    assert refuse_unless_packable(twin_spec(kind).meta_model()) is None


@pytest.mark.parametrize("kind", ["mamba", "bloom", "bert", "t5"])
def test_these_would_mix_them(kind):
    with pytest.raises(Unsupported, match=r"drop data\.pack"):
        refuse_unless_packable(twin_spec(kind).meta_model())


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["1", "0", "1.0"], {}),
        (["b ", "a", "c"], {"id2label": {0: "a", 1: "b", 2: "c"}}),
        (["10", "9", "-1"], {"id2label": {0: "-1", 1: "9", 2: "10"}}),
        (["0.5", "2"], {"num_labels": 1}),
        (["Yes", "yes"], "line 3: the label 'yes' is spelt 'Yes' above"),
        (["yes", "yes."], "line 3: the label 'yes.' is spelt 'yes' above"),
        (["caf\u00e9", "cafe\u0301", "tea"], {"id2label": {0: "caf\u00e9", 1: "tea"}}),
        (["a", ""], "line 3: field 'label' is empty"),
        (["0,5", "1"], "line 2: write the number"),
    ],
)
def test_the_head_follows_the_labels(tmp_path, labels, expected):
    (tmp_path / "rows.csv").write_text("text;label\n" + "".join(f"words;{label}\n" for label in labels))
    data = DataConfig(name="dataset", path=str(tmp_path / "rows.csv"))
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            fitted_to_classes(twin_spec("bert"), data, [])
        return
    settings = fitted_to_classes(twin_spec("bert"), data, [])
    assert settings.architecture == "BertForSequenceClassification"
    assert {key: settings.config[key] for key in ("id2label", "num_labels") if key in settings.config} == expected


@pytest.mark.parametrize("kind", ["t5", "llama", "bert"])
def test_a_label_that_is_named_is_learned_or_missed(tmp_path, kind):
    (tmp_path / "rows.csv").write_text("article,summary\nlong words,ok\nmore words,no\n")

    def labels(label):
        data = DataConfig(name="dataset", path=str(tmp_path / "rows.csv"), field="article", label=label)
        spec = dataclasses.replace(twin_spec(kind), settings=fitted_to_classes(twin_spec(kind), data, []))
        return next(BatchStream(Encoder(spec, data, 32), Source.for_training(data), 2).once()).batch["labels"]

    # A class or two bytes for each row, and a decoder's end of text.
    assert labels("summary").ne(-100).sum() == {"bert": 2, "t5": 4, "llama": 6}[kind]
    with pytest.raises(UserError, match="no field 'sumary'"):
        labels("sumary")
