"""Reads the rows of a .txt, .jsonl, .json, .csv or .tsv file one at a time, each with the number of its line.

`datasets` reads these too, but cannot name a bad line, and turns cells such as 1.10 and NA into other values.
"""

import codecs
import contextlib
import csv
import io
import itertools
import json
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, TextIO

import chardet
import fsspec.compression
import fsspec.utils

from parallelx.data.fields import has_surrogate, type_name
from parallelx.errors import UserError, first_line

# A .txt row is cut here, far beyond task.seq_len, so that a file with no line breaks cannot fill the memory.
MAX_TEXT_CHARACTERS = 2**22
# Half a JSON or CSV row cannot be parsed and a packed document is never cut, so a longer one is refused.
MAX_ROW_CHARACTERS = 2**26
TEXT_FORMATS = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")

# One-byte encodings are too alike to be told apart without changing letters, so those take data.encoding.
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_BLOCK = 2**16
_MOST_LINES_ABOVE_HEADER = 20
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_WRAPPER = re.compile(r'\s*(\{\s*"(data|rows|train|examples)"\s*:\s*)?\[')
# Not strict, so that a raw tab or form feed inside a string is text.
_JSON = json.JSONDecoder(strict=False)

# Decoding runs a buffer ahead of the rows. Marking bad bytes with a character that no valid file decodes to, instead
# of raising, blames the right line and spares a job that never reaches it.
_MARK_BAD_BYTES = "parallelx.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\udcff", error.end))


class Row(NamedTuple):
    """One row's values by column, where it stands, and the folder that its file names start from."""

    values: dict[str, Any]
    where: str
    folder: Path = Path()
    # For each column whose file lists its classes, those in the order of their ids.
    classes: Mapping[str, list[str]] = MappingProxyType({})
    # Arrow gives each object all the keys of its column, with null for those that it lacked.
    from_table: bool = False


def format_of(path: Path) -> str:
    """The file's suffix, without that of its compression."""
    return Path(path.stem if _compression(path) else path.name).suffix.lower()


def read_text_file(
    path: Path, columns: Collection[str], encoding: str | None = None, *, cuts_lines: bool = True
) -> Iterator[Row]:
    """Stream a file's rows. Raises UserError with the line of a bad one.

    A table's header is its first line that has one of `columns`. A .txt file's lines become the first of `columns`.
    """
    try:
        with _opened(path, encoding) as file:
            reader = _Reader(path, file)
            rows: dict[str, Callable[[], Iterator[tuple[int, Any]]]] = {
                ".txt": lambda: reader.texts(next(iter(columns)), may_cut=cuts_lines),
                ".json": reader.json_values,
                ".csv": lambda: reader.table(columns, ",;\t|"),
                ".tsv": lambda: reader.table(columns, "\t"),
            }
            for line, values in rows.get(format_of(path), reader.json_lines)():
                if not isinstance(values, dict):
                    example = json.dumps({next(iter(columns)): "..."}, ensure_ascii=False)
                    raise reader.error(line, f"the row is {type_name(values)}. Each must be an object: {example}")
                yield Row(values, f"{path}, line {line}", path.parent)
    except UserError:
        raise
    except Exception as error:
        # Each decompressor has errors of its own.
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UserError(f"{path} cannot be read ({cause}). Check that the file is whole and readable.") from error


def _compression(path: Path) -> str | None:
    return fsspec.utils.infer_compression(path.name.lower())


@contextlib.contextmanager
def _opened(path: Path, encoding: str | None) -> Iterator[TextIO]:
    decompress = fsspec.compression.compr[_compression(path)]
    if _compression(path) == "zip":
        with zipfile.ZipFile(path) as archive:
            # fsspec would read the first and say nothing of the others.
            if any(not name.startswith("__MACOSX/") for name in archive.namelist()[1:]):
                raise UserError(f"{path} holds several files. Unpack it, and point data.path at the folder.")
    with path.open("rb") as file, decompress(file, mode="rb") as binary:
        start = binary.read(_BLOCK)
    encoding = encoding or chardet.detect(start, include_encodings=_UNICODE, no_match_encoding="utf-8")["encoding"]
    with path.open("rb") as file, decompress(file, mode="rb") as binary:
        # Universal newlines end a line at LF, CRLF or CR and, unlike str.splitlines, at nothing else.
        yield io.TextIOWrapper(binary, encoding=encoding or "utf-8", errors=_MARK_BAD_BYTES, newline=None)


class _Reader:
    """Each format's rows, with the number of the line on which each starts."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file

    def error(self, line: int, message: str) -> UserError:
        return UserError(f"{self._path}, line {line}: {message}.")

    def texts(self, column: str, *, may_cut: bool) -> Iterator[tuple[int, Any]]:
        for line, text in enumerate(self._lines(may_cut=may_cut), 1):
            yield line, {column: text.removesuffix("\n")}

    def json_lines(self) -> Iterator[tuple[int, Any]]:
        for line, text in enumerate(self._lines(), 1):
            if line == 1 and text.strip() in ("[", "{"):
                yield from self.json_values(text)
                return
            if text.strip() in ("[", "{"):
                raise self.error(
                    line, "this JSON spans several lines. Name the file .json, or put one object on each line"
                )
            if text.strip():
                with self._parsing(line):
                    values = _JSON.decode(text.removesuffix("\n"))
                yield line, values

    def json_values(self, start: str = "") -> Iterator[tuple[int, Any]]:
        """The members of an array, perhaps under "data", or objects one after another. `start` is read already."""
        text = (start + self._file.read(_BLOCK)).lstrip("\ufeff")
        opening = _WRAPPER.match(text)
        at = opening.end() if opening else 0
        # `line` is the number of the line at the position `counted`.
        line, counted = 1, 0
        has_ended = False
        while True:
            at = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
            line, counted = line + text.count("\n", counted, at), at
            if at == len(text) and has_ended and not opening:
                return
            if opening and text.startswith("]", at):
                if (text[at + 1 :] + self._file.read(_BLOCK)).strip() != ("}" if opening[1] else ""):
                    raise self.error(line, "more follows the list of rows. Keep one list in the file")
                return
            with self._parsing(line, column=False):
                try:
                    values, end = _JSON.raw_decode(text, at)
                except json.JSONDecodeError:
                    if has_ended or len(text) - at >= MAX_ROW_CHARACTERS:
                        raise
                    # Doubling keeps the work on a long row linear.
                    more = self._file.read(max(_BLOCK, len(text) - at))
                    text = text[at:] + more
                    counted = at = 0
                    has_ended = not more
                    continue
            self._check(line, text[at:end])
            yield line, values
            at = end

    def table(self, columns: Collection[str], delimiters: str) -> Iterator[tuple[int, Any]]:
        lines = self._lines()
        top = list(itertools.islice(lines, _MOST_LINES_ABOVE_HEADER))
        csv.field_size_limit(MAX_ROW_CHARACTERS)
        skipped, delimiter = _find_header(top, columns, delimiters)
        reader = csv.reader(itertools.chain(top[skipped:], lines), delimiter=delimiter, strict=True)
        wanted = {name.casefold(): name for name in columns}
        names: list[str] = []
        line = skipped + 1
        try:
            for cells in reader:
                as_names = [wanted.get(cell.strip().casefold(), cell.strip()) for cell in cells]
                if not names:
                    names = as_names
                    if twice := [name for name in columns if names.count(name) > 1]:
                        raise self.error(line, f"two columns are named {twice[0]!r}. Rename one")
                # Files that were joined end to end have the header again.
                elif any(map(str.strip, cells)) and as_names != names:
                    if any(map(str.strip, cells[len(names) :])) or any(names[len(cells) :]):
                        counts = f"the row has {len(cells)} cells, and the header {len(names)}"
                        raise self.error(line, f"{counts}. Fill it, or put quotes around text that has {delimiter!r}")
                    yield line, dict(zip(names, cells, strict=False))
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            fix = 'Put quotes around a cell that has any, and double those within it: "a ""b"""'
            raise self.error(line, f"the row's quotes do not match ({error}). {fix}") from None

    def _lines(self, *, may_cut: bool = False) -> Iterator[str]:
        limit = MAX_TEXT_CHARACTERS if may_cut else MAX_ROW_CHARACTERS
        for line, text in enumerate(iter(lambda: self._file.readline(limit), ""), 1):
            is_cut = len(text) == limit and not text.endswith("\n")
            self._check(line, text)
            if is_cut and not may_cut:
                raise self.error(line, f"the row reaches {limit:,} characters. Put one example on each line")
            # Files that were joined end to end have a byte order mark where each began.
            yield text.lstrip("\ufeff")
            while is_cut:
                rest = self._file.readline(limit)
                is_cut = bool(rest) and not rest.endswith("\n")

    def _check(self, line: int, text: str) -> None:
        if "\0" in text:
            raise self.error(line, "holds a NUL character. Remove it, or save the file as UTF-8 text")
        if has_surrogate(text):
            fix = "Save it as UTF-8, or name its encoding, as in data.encoding=cp1252"
            raise self.error(line, f"this is not valid {self._file.encoding.upper()} text. {fix}")

    @contextlib.contextmanager
    def _parsing(self, line: int, *, column: bool = True) -> Iterator[None]:
        try:
            yield
        except json.JSONDecodeError as error:
            place = f" at column {error.colno}" if column else ""
            raise self.error(line, f"not valid JSON ({error.msg.removesuffix(' at')}{place}). Fix the row") from None
        except (RecursionError, ValueError):
            raise self.error(line, "the row nests too deeply or holds too long a number. Remove the row") from None


def _find_header(lines: list[str], columns: Collection[str], delimiters: str) -> tuple[int, str]:
    """How many lines, such as a title, stand above the header; and the delimiter."""
    wanted = {name.casefold() for name in columns}
    for (number, line), delimiter in itertools.product(enumerate(lines), delimiters):
        if wanted & {cell.strip().casefold() for cell in next(csv.reader([line], delimiter=delimiter), [])}:
            return number, delimiter
    return 0, max(delimiters, key="".join(lines[:1]).count)
