import json
import subprocess
import sys
import tracemalloc
from itertools import islice

import pytest

from parallelx.data import text
from parallelx.data.text import Example, read_examples
from parallelx.errors import UserError

ROWS = ["naïve café", "  一 indented 🙂", "one\u2028row\x0cstill\x85here\ttoo"]


@pytest.fixture
def read(tmp_path):
    def read(name, content, field="text"):
        (tmp_path / name).write_bytes(content)
        return read_examples(tmp_path / name, field)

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
    assert [example.text for example in read("data.txt", "\n".join(rows).encode(encoding))] == rows


def test_joined_files_lose_their_marks(read):
    assert list(read("data.jsonl", '{"body": "a"}\n'.encode("utf-8-sig") * 2, "body")) == [("a", 1), ("a", 2)]


def test_blank_values_are_skipped(read):
    assert list(read("data.jsonl", b'{"text": ""}\n{"text": "a\\nb"}\n')) == [("a\nb", 2)]


def test_faults_beyond_the_rows_taken_do_not_matter(read):
    examples = read("data.txt", b"first\nsecond\n\xff\n")
    assert list(islice(examples, 2)) == [Example("first", 1), Example("second", 2)]
    with pytest.raises(UserError, match="line 3"):
        next(examples)


@pytest.mark.parametrize("length", [999, 1000, 1001, 5_000_000])
def test_a_long_row_is_cut_in_bounded_memory(read, monkeypatch, length):
    monkeypatch.setattr(text, "MAX_TEXT_CHARACTERS", 1000)
    examples = read("data.txt", b"x" * length + b"\r\nnext")
    tracemalloc.start()
    try:
        assert list(examples) == [("x" * min(length, 1000), 1), ("next", 2)]
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_a_json_row_too_long_to_parse_is_refused(read, monkeypatch):
    monkeypatch.setattr(text, "MAX_JSON_CHARACTERS", 10)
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
        ("data.csv", b"text\na\n", "not a .txt or .jsonl file"),
        ("data.txt", "a\nb".encode("utf-16")[:-1], "line 2: this is not valid UTF-16"),
    ],
)
def test_a_bad_file_is_named(read, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        list(read(name, content))


def test_a_path_that_is_no_file_is_named(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        list(read_examples(tmp_path / "absent.txt", "text"))
    with pytest.raises(UserError, match="is a folder"):
        list(read_examples(tmp_path, "text"))


def test_reading_needs_no_torch():
    script = "import sys, parallelx.data.text; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
