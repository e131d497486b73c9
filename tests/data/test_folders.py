"""Each file of a folder is read, or belongs to another split, or is named as left out."""

import zipfile

import pytest

from parallelx.config.schema import DataConfig
from parallelx.data.sources import Source
from parallelx.errors import UserError


@pytest.fixture
def source(tmp_path):
    def source(names, **keys):
        for name in names.split():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(name)
        return Source.for_training(DataConfig(path=str(tmp_path), **keys))

    return source


def read(source):
    return " ".join(row.values["text"] for row in source.rows(["text"]))


@pytest.mark.parametrize(
    "names",
    [
        "emma.txt the-great-train-robbery.txt",
        "dev-notes.txt emma.txt night_train.txt turing-test.txt",
        "basic-training/a.txt poems/b.txt",
        "boat.txt car.txt train.txt",
        "__init__.txt copying.txt notice.txt",
    ],
)
def test_a_word_in_a_title_drops_no_file(source, names):
    assert read(source(names)) == names
    assert not source(names).notes(["text"], "text")


@pytest.mark.parametrize(
    ("training", "others"),
    [
        ("wiki.train.txt", "wiki.test.txt"),
        ("reviews.txt", "reviews_test.txt"),
        ("train_a.txt train_b.txt", "my_test.txt"),
        ("train-00000-of-00001.txt", "dataset_infos.json"),
        ("a.txt b.txt", "cover.png"),
        ("trainset.txt", "testData.txt"),
        ("train.txt", "holdout.txt"),
        ("train/acid-test.txt train/b.txt", "test/night-train.txt"),
    ],
)
def test_files_that_give_no_rows_are_named(source, training, others):
    assert read(found := source(f"{training} {others}")) == training
    assert found.notes(["text"], "text")[0].endswith(f"give no train rows: {others}.")


@pytest.mark.parametrize(
    ("names", "message"),
    [("train.txt test.txt more.txt", r"more\.txt for no split"), ("a.txt b.md", r"b\.md is in no format")],
)
def test_a_file_that_may_be_meant_for_training_is_not_passed_over(source, names, message):
    with pytest.raises(UserError, match=message):
        read(source(names))


def test_a_split_that_the_user_names_is_found_in_a_title_too(source):
    assert read(source("a.txt final-test-rows.txt", eval_split="test")) == "a.txt"


def test_images_without_classes_may_lie_in_another_split(source):
    rows = source("train/cat/1.png train/test/2.png test/3.png").rows(["label"], medium="image")
    assert [row.values["label"] for row in rows] == ["cat", "test"]


def test_linked_folders_are_read_once(source, tmp_path):
    found = source("a.txt .elsewhere/b.txt")
    (tmp_path / "linked").symlink_to(tmp_path / ".elsewhere")
    (tmp_path / ".elsewhere/back").symlink_to(tmp_path)
    assert read(found) == "a.txt .elsewhere/b.txt"


def test_images_that_the_metadata_lacks_are_named(source, tmp_path):
    found = source("a.png b.png")
    (tmp_path / "metadata.csv").write_text("file_name,label\n./a.png,x\n")
    assert found.notes(["label", "file_name"], "image")[0].endswith(": b.png.")


def test_an_archive_of_several_files_is_refused(source, tmp_path):
    with zipfile.ZipFile(tmp_path / "rows.txt.zip", "w") as archive:
        archive.writestr("a.txt", "a")
        archive.writestr("b.txt", "b")
    with pytest.raises(UserError, match="holds several files"):
        read(source(""))
