"""A label means what the user meant by it, and a head's row keeps its meaning or is drawn anew."""

import pytest
import torch
import transformers

from parallelx.errors import UserError
from parallelx.models.whole import whole_model
from tests.data.samples import END, first_batch, resolved, save_text_model, targets
from tests.finetune.samples import write_rows
from tests.helpers import passed

COLOURS = ["RED", "GREEN", "BLUE", "GREY"]


@pytest.fixture(scope="module")
def painter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("painter")
    return save_text_model(folder, "BertForSequenceClassification", id2label=dict(enumerate(COLOURS)))


@pytest.fixture
def rows(tmp_path):
    def rows(labels, name="rows.jsonl"):
        return write_rows(tmp_path / name, [{"text": f"row {at}", "label": label} for at, label in enumerate(labels)])

    return rows


def outcome(job):
    config = job.model.config
    return [config.id2label[at] for at in range(config.num_labels)], job.workload.example["labels"].tolist()


@pytest.mark.parametrize(
    ("labels", "keys", "classes", "ids"),
    [
        (["grey", "Blue", "green", "red"], {}, COLOURS, [3, 2, 1, 0]),
        (["blue", "red"], {}, COLOURS, [2, 0]),
        ([3, 0, 1], {}, COLOURS, [3, 0, 1]),
        ([1, 0], {}, ["0", "1"], [1, 0]),
        ([4, 1, 2, 3], {}, ["1", "2", "3", "4"], [3, 0, 1, 2]),
        ([1, -1], {}, ["-1", "1"], [1, 0]),
        (["d", "c", "b", "a"], {}, ["a", "b", "c", "d"], [3, 2, 1, 0]),
        (["red", "blue"], {"labels": COLOURS[::-1]}, COLOURS[::-1], [3, 1]),
        ([0, -1, 1, -1, 2, 3], {"labels": COLOURS}, COLOURS, [0, 1, 2, 3]),
        ([0, -1, 1], {"labels": [-1, 0, 1]}, ["-1", "0", "1"], [1, 0, 2]),
    ],
)
def test_a_row_of_the_head_stays_only_with_its_class(painter, rows, labels, keys, classes, ids):
    job, _ = resolved(painter, rows(labels), **keys)
    assert outcome(job) == (classes, ids)
    before = transformers.AutoModelForSequenceClassification.from_pretrained(painter).classifier.weight
    after = whole_model(job.model, torch.float32).classifier.weight
    kept = {(COLOURS[old], classes[new]) for old, new in (before[:, None] == after).all(-1).nonzero().tolist()}
    assert kept == ({(name, name) for name in COLOURS} if classes == COLOURS else set())


@pytest.mark.slow
def test_the_ranks_draw_the_same_new_head_as_the_reference(job, painter, rows):
    path = rows(list("abcd"))
    result = passed(job(f"model={painter} task=finetune data=dataset data.path={path} parallel=dp2 task.lr=1e-9"))
    old, new = (
        transformers.AutoModelForSequenceClassification.from_pretrained(folder).classifier.weight
        for folder in (painter, result.folder / "model")
    )
    assert (old - new).abs().amax(1).min() > 1e-3


@pytest.mark.parametrize(
    ("labels", "keys", "message"),
    [
        ([0, 1, -1], {}, r"-1 may be a class.*data\.labels=\[RED,GREEN,BLUE,GREY\]"),
        (["good", "bad", -1], {}, r"data\.labels=\[bad,good\]"),
        ([0.5, 1.5, "n/a"], {}, "line 3: the label 'n/a' is not a number"),
        (["a", "b"], {"config": {"num_labels": 5}}, r"model\.config\.num_labels does not fit"),
        (["a", "b"], {"label": None}, "learns labels"),
        (["a", "b"], {"name": "text"}, "needs labels"),
        (["a", "b"], {"name": "text", "labels": ["a", "b"]}, r"data\.labels is set"),
    ],
)
def test_what_is_unclear_is_refused(painter, rows, labels, keys, message):
    with pytest.raises(UserError, match=message):
        resolved(painter, rows(labels), "train", **keys)


def test_evaluation_labels_are_not_taken_for_ids_in_an_order_of_ours(painter, rows):
    with pytest.raises(UserError, match=r"held\.jsonl, line 2: the label '0' is not among"):
        resolved(painter, rows(["yes", "no"]), eval_path=str(rows(["Yes", 0], "held.jsonl")))


@pytest.mark.parametrize(("outputs", "labels"), [(1, [1, 0, 5]), (1, [0, 1]), (2, [2e-05, 1e-05]), (3, [-1, 0.5])])
def test_a_regression_learns_the_numbers(tmp_path, rows, outputs, labels):
    model = save_text_model(tmp_path / "model", "BertForSequenceClassification", num_labels=outputs)
    classes, values = outcome(resolved(model, rows(labels))[0])
    assert len(classes) == 1 and values == pytest.approx(labels)


@pytest.fixture
def declared(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["z", "y", "x"]))
    rows = datasets.Dataset.from_dict({"text": list("abc"), "label": [2, -1, 0]}, features=features)
    rows.to_parquet(tmp_path / "rows.parquet")
    return tmp_path / "rows.parquet"


def test_a_files_own_classes_keep_their_ids_and_its_unlabelled_rows_are_counted(painter, declared):
    job, notes = resolved(painter, declared, "train")
    assert outcome(job) == (["z", "y", "x"], [2, 0])
    assert "1 of 3 rows had no label" in notes


def test_a_decoder_learns_to_write_the_label(tmp_path, declared, rows):
    model = save_text_model(tmp_path / "model")
    assert targets(first_batch(model, declared)["labels"])[1][:2] == [ord("z"), END]
    assert targets(first_batch(model, rows(["x"]), label=None)["labels"]) == [list(b"row 0")]
    with pytest.raises(UserError, match="line 2: it has a label, and the first row has none"):
        first_batch(model, write_rows(tmp_path / "some.jsonl", [{"text": "a"}, {"text": "b", "label": "x"}]))


@pytest.mark.parametrize("fields", [{"weight": 0}, {"loss_mask": [0, 1]}, {"label": False}, {"split": "test"}])
def test_a_field_that_speaks_of_training_is_not_ignored(tmp_path, fields):
    path = write_rows(tmp_path / "rows.jsonl", [{"text": "a", "split": "train"}, {"text": "b", **fields}])
    with pytest.raises(UserError, match=f"line 2: .*{next(iter(fields))}"):
        resolved(save_text_model(tmp_path / "model"), path, name="text")
