import bz2
import csv
import gzip
import io
import json
import lzma
import subprocess
import sys
import tracemalloc
from itertools import islice

import pyarrow.parquet
import pytest
import zstandard

from parallelx.config.schema import DataConfig
from parallelx.data import text_files
from parallelx.data.examples import ExampleReader
from parallelx.data.sources import Source
from parallelx.errors import UserError

ROWS = ["naïve café", "  一 indented 🙂", "one\u2028row\x0cstill\x85here\ttoo"]


def read_examples(path, field="text", **keys):
    data = DataConfig(name="text", path=str(path), field=field, **keys)
    examples = ExampleReader(Source.for_training(data), data).examples()
    return ((example.text, int(example.where.rpartition(" ")[2])) for example in examples)


@pytest.fixture
def read(tmp_path):
    def read(name, content, field="text", **keys):
        (tmp_path / name).write_bytes(content)
        return read_examples(tmp_path / name, field, **keys)

    return read


@pytest.mark.parametrize("suffix", [".txt", ".jsonl", ".TXT"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "mark"),
    [(name, mark) for name in ("utf-8", "utf-16-le", "utf-16-be") for mark in ("", "\ufeff")]
    + [("utf-32-le", "\ufeff")],
)
def test_every_way_of_saving_gives_the_same_examples(read, suffix, newline, encoding, mark):
    rows = [json.dumps({"text": row}, ensure_ascii=False) for row in ROWS] if suffix == ".jsonl" else ROWS
    content = mark + newline.join([rows[0], "", " \t", rows[1], rows[2]])
    assert list(read("data" + suffix, content.encode(encoding))) == list(zip(ROWS, [1, 4, 5], strict=True))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("rows", [["一二三四五六七八", "九十百千万"], ["Привет мир", "Добрый день"]])
def test_unmarked_utf16_with_little_ascii(read, encoding, rows):
    assert [text for text, _ in read("data.txt", "\n".join(rows).encode(encoding))] == rows


TEXTS = ["1.10", "NA", 'a "b", c;\td', "two\nlines é"]


def table(delimiter, header=("text", "id")):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([header, *((text, 1) for text in TEXTS)])
    return file.getvalue().encode()


def parquet():
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), file)
    return file.getvalue()


RECORDS = [{"text": text} for text in TEXTS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
FILES = {
    "commas.csv": table(","),
    "excel.CSV": b"\xef\xbb\xbfsep=;\r\nReviews\r\n\r\n" + table(";", (" Text", "id")) + b";\r\n",
    "tabs.tsv.bz2": bz2.compress(table("\t")),
    "array.json": json.dumps(RECORDS, indent=2).encode(),
    "wrapped.json.xz": lzma.compress(json.dumps({"data": RECORDS}).encode()),
    "lines.json": LINES,
    "rows.jsonl.gz": gzip.compress(LINES, mtime=0),
    "rows.jsonl.zst": zstandard.compress(LINES),
    "rows [1].parquet": parquet(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_texts(read, name):
    assert [text for text, _ in read(name, FILES[name])] == TEXTS


def test_a_long_json_array_is_read_in_pieces_with_its_lines(read):
    rows = [{"text": "x" * (number * 7919 % 3000 + 1)} for number in range(200)] + [{"text": "y" * 300_000}]
    found = list(read("data.json", json.dumps(rows, indent=1).encode()))
    assert found == [(row["text"], 2 + 3 * number) for number, row in enumerate(rows)]


def test_another_encoding_is_read_when_it_is_named(read):
    assert list(read("data.txt", "café".encode("cp1252"), encoding="cp1252")) == [("café", 1)]


def test_a_folder_gives_the_files_of_its_split(tmp_path):
    for name in ("train-0.txt", "train-1.txt", "test.txt", ".train.txt"):
        (tmp_path / name).write_text(name)
    assert [text for text, _ in read_examples(tmp_path)] == ["train-0.txt", "train-1.txt"]
    assert [text for text, _ in read_examples(tmp_path, split="test")] == ["test.txt"]
    with pytest.raises(UserError, match=r"no split 'dev'\. Its splits are: test, train"):
        list(read_examples(tmp_path, split="dev"))


def test_joined_files_lose_their_marks(read):
    assert list(read("data.jsonl", '{"body": "a"}\n'.encode("utf-8-sig") * 2, "body")) == [("a", 1), ("a", 2)]


def test_blank_values_are_skipped(read):
    assert list(read("data.jsonl", b'{"text": ""}\n{"text": "a\\nb"}\n')) == [("a\nb", 2)]


def test_faults_beyond_the_rows_taken_do_not_matter(read):
    examples = read("data.txt", b"first\nsecond\n\xff\n")
    assert list(islice(examples, 2)) == [("first", 1), ("second", 2)]
    with pytest.raises(UserError, match="line 3"):
        next(examples)


@pytest.mark.parametrize("length", [999, 1000, 1001, 5_000_000])
def test_a_long_row_is_cut_in_bounded_memory(read, monkeypatch, length):
    monkeypatch.setattr(text_files, "MAX_TEXT_CHARACTERS", 1000)
    examples = read("data.txt", b"x" * length + b"\r\nnext")
    tracemalloc.start()
    try:
        assert list(examples) == [("x" * min(length, 1000), 1), ("next", 2)]
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_a_json_row_too_long_to_parse_is_refused(read, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_ROW_CHARACTERS", 10)
    with pytest.raises(UserError, match="line 1: the row reaches 10 characters"):
        list(read("data.jsonl", b'{"text": "long enough"}'))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"id": 1, "body": "a"}', "no field 'text'. The row's fields are: 'id', 'body'. Set data.field"),
        (b'{"text": null}', "is null, not a string"),
        (b'{"text": ["a"]}', "is a list, not a string"),
        (b'"a"', "the row is a string"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        (b'{"text": "caf\xe9"}', "not valid UTF-8"),
        (b'{"text": "a\0b"}', "NUL"),
        (b'[\n{"text": "a"}\n]', "spans several lines"),
        pytest.param(b"[" * 200_000, "nests too deeply|not valid JSON", id="deep"),
    ],
)
def test_a_bad_row_is_named(read, row, message):
    with pytest.raises(UserError, match=rf"data\.jsonl, line 3: .*({message})"):
        list(read("data.jsonl", b'{"text": "fine"}\n\n' + row))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.txt", b"", "holds no text"),
        ("data.jsonl", b"\xef\xbb\xbf\r\n", "holds no text"),
        ("data.txt", b"an even length\0\nsecond line\n", "line 1: holds a NUL"),
        ("data.xlsx", b"PK", "in no format that parallelx reads"),
        ("data.txt.gz", gzip.compress(b"a\n" * 100, mtime=0)[:-9], "cannot be read"),
        ("data.parquet", b"text", "cannot be read"),
        ("data.csv", b'text,id\n"a\nb",1\nc, d,2\n', "line 4: the row has 3 cells, and the header 2"),
        ("data.csv", b'text,id\na,1\n"b,2\nc,3\n', "line 3: the row's quotes do not match"),
        ("data.csv", b"body,id\na,1\n", "line 2: no field 'text'"),
        ("data.csv", "text\ncafé au lait\n".encode("cp1252"), "line 2: .*data.encoding=cp1252"),
        ("data.json", b'[{"text": "a"},\n{"text": }]', "line 2: not valid JSON"),
        ("data.json", b'[{"text": "a"},\n{"text": "b"}', "line 2: not valid JSON"),
        ("data.json", b'[{"text": "a"}]\n[{"text": "b"}]', "more follows"),
        ("data.txt", "a\nb".encode("utf-16")[:-1], "line 2: this is not valid UTF-16"),
    ],
)
def test_a_bad_file_is_named(read, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        list(read(name, content))


def test_a_path_that_is_no_file_is_named(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        list(read_examples(tmp_path / "absent.txt", "text"))
    with pytest.raises(UserError, match="holds no data files"):
        list(read_examples(tmp_path, "text"))


def test_reading_needs_no_torch():
    script = "import sys, parallelx.data.examples; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        ("training.txt", "testing.txt"),
        ("Train.txt", "Test.txt"),
        ("train1.txt", "test1.txt"),
        ("data.txt", "valid.txt"),
        ("dev_train.txt", "dev_eval.txt"),
        ("train/part.txt", "val/part.txt"),
        ("latest.txt", "holdout.txt"),
    ],
)
def test_held_out_files_are_not_trained_on(tmp_path, training, held_out):
    for name in (training, held_out, "LICENSE.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    data = DataConfig(name="text", path=str(tmp_path), eval_split="holdout" if "holdout" in held_out else None)
    sources = Source.for_training(data), Source.for_evaluation(data)
    assert [[row.values["text"] for row in source.rows(["text"])] for source in sources] == [[training], [held_out]]


@pytest.mark.parametrize("held_out", ["unseen.txt", "unseen"])
def test_evaluation_data_among_the_training_files_is_refused(tmp_path, held_out):
    (tmp_path / "unseen").mkdir()
    for name in ("rows.txt", "unseen.txt", "unseen/rows.txt", "test.txt"):
        (tmp_path / name).write_text(name)

    def training_rows(eval_path):
        return list(Source.for_training(DataConfig(path=str(tmp_path), eval_path=str(eval_path))).rows(["text"]))

    with pytest.raises(UserError, match="would be trained on"):
        training_rows(tmp_path / held_out)
    assert len(training_rows(tmp_path / "test.txt")) == len(training_rows(tmp_path)) == 3


def test_a_saved_data_set_gives_the_split_that_is_asked_for_or_none(tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "valid")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)

    def evaluated(**keys):
        return [row.values["text"] for row in Source.for_evaluation(DataConfig(**keys)).rows(["text"])]

    assert evaluated(eval_path=str(tmp_path)) == evaluated(path=str(tmp_path), eval_split="valid") == ["valid"]
    with pytest.raises(UserError, match=r"no split 'test'\. Its splits are: train, valid"):
        evaluated(path=str(tmp_path), eval_split="test")
    with pytest.raises(UserError, match="no split 'test'"):
        evaluated(path=str(tmp_path / "train"), eval_split="test")


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("Training/cat Training/dog Testing/bird", ["cat", "dog"]),
        ("seg_train/seg_train/cat seg_train/seg_train/dog seg_test/bird", ["cat", "dog"]),
        ("bus car train", ["bus", "car", "train"]),
        ("cat/monday dog/monday", None),
    ],
)
def test_an_images_folder_names_its_class(tmp_path, folders, expected):
    for name in folders.split():
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "test.png").touch()
    rows = Source.for_training(DataConfig(path=str(tmp_path))).rows([])
    if expected:
        assert [row.values["label"] for row in rows] == expected
    else:
        with pytest.raises(UserError, match="unclear which folder"):
            next(rows)


def test_a_json_list_that_is_named_jsonl_is_read(read):
    assert list(read("rows.jsonl", b'[\n{"text": "a"},\n{"text": "b"}\n]')) == [("a", 2), ("b", 3)]
