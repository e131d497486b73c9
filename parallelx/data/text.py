"""Reads examples from a .txt or .jsonl file, one row at a time."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from parallelx.errors import UserError

# A .txt row is cut here, far beyond what a job tokenises, so a file with no line breaks cannot fill the memory.
MAX_TEXT_CHARACTERS = 2**22
# Half a JSON row cannot be parsed, so a longer one is refused.
MAX_JSON_CHARACTERS = 2**26

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_SURROGATE = re.compile("[\ud800-\udfff]")
_GIBBERISH = re.compile("[\x01-\x08\x0e-\x1a\ufffd]")
_JSON_TYPES = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "a number",
    float: "a number",
    bool: "true or false",
    type(None): "null",
}

# Decoding runs a buffer ahead of the rows. Marking bad bytes with a character that no valid file decodes to, instead
# of raising, blames the right line and spares a job that never reaches it.
_MARK_BAD_BYTES = "parallelx.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\udcff", error.end))


class Example(NamedTuple):
    """One example's text, and the number of its line in the file."""

    text: str
    line: int


def read_examples(path: Path, field: str) -> Iterator[Example]:
    """Each line of a .txt file, or each row's `field` in a .jsonl file. Blank ones are skipped."""
    suffix = path.suffix.lower()
    if path.is_dir():
        raise UserError(f"{path} is a folder. Set data.path to a .txt or .jsonl file.")
    if suffix not in (".txt", ".jsonl"):
        raise UserError(
            f"{path} is not a .txt or .jsonl file. Save it as .txt (an example a line) or .jsonl (an object a line)."
        )
    is_json = suffix == ".jsonl"
    found = False
    try:
        with _open(path) as file:
            for line, row in _rows(file, path, is_json):
                text = _field(row, field, f"{path}, line {line}") if is_json else row
                if text.strip():
                    found = True
                    yield Example(text, line)
    except FileNotFoundError:
        raise UserError(f"{path.absolute()} does not exist. Check data.path.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check data.path and its permissions.") from None
    if not found:
        raise UserError(f"{path} holds no text. Add at least one example, or use data=synthetic.")


def _open(path: Path) -> TextIO:
    binary = path.open("rb")
    # Universal newlines end a line at LF, CRLF or CR and, unlike str.splitlines, at nothing else.
    return io.TextIOWrapper(binary, encoding=_encoding(binary.peek()), errors=_MARK_BAD_BYTES, newline=None)


def _encoding(start: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    # Unmarked UTF-16 shows in the zero byte of each ASCII character.
    big, little = start[0::2].count(0), start[1::2].count(0)
    if abs(big - little) > len(start) // 4:
        return "utf-16-be" if big > little else "utf-16-le"
    # Scripts with little ASCII are gibberish as UTF-8, and have line ends in one byte order only.
    if len(_GIBBERISH.findall(start.decode("utf-8", errors="replace"))) > len(start) // 10:
        for encoding in ("utf-16-le", "utf-16-be"):
            if re.search("[\r\n]", start.decode(encoding, errors="replace")):
                return encoding
    return "utf-8"


def _rows(file: TextIO, path: Path, is_json: bool) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, each with its number."""
    limit = MAX_JSON_CHARACTERS if is_json else MAX_TEXT_CHARACTERS
    for line, row in enumerate(iter(lambda: file.readline(limit), ""), start=1):
        is_cut = len(row) == limit and not row.endswith("\n")
        if "\0" in row:
            raise UserError(f"{path}, line {line}: holds a NUL character. Remove it, or save the file as UTF-8 text.")
        if _SURROGATE.search(row):
            raise UserError(f"{path}, line {line}: this is not valid {file.encoding.upper()} text. Save it as UTF-8.")
        if is_cut and is_json:
            raise UserError(f"{path}, line {line}: the row reaches {limit:,} characters. Put one object on each line.")
        # Files that were joined end to end have a byte order mark where each began.
        text = row.removesuffix("\n").lstrip("\ufeff")
        if text.strip():
            yield line, text
        while is_cut:
            rest = file.readline(limit)
            is_cut = bool(rest) and not rest.endswith("\n")


def _field(row: str, field: str, where: str) -> str:
    try:
        # Not strict, so that a raw tab or form feed inside a string is text.
        record = json.loads(row, strict=False)
    except json.JSONDecodeError as error:
        if row.strip() in ("[", "{"):
            raise UserError(f"{where}: this JSON spans several lines. Put one whole object on each line.") from None
        raise UserError(
            f"{where}: not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}). "
            "Put one whole object on each line."
        ) from None
    except (RecursionError, ValueError):
        raise UserError(f"{where}: the row nests too deeply or holds too long a number. Remove the row.") from None
    if not isinstance(record, dict):
        example = json.dumps({field: "..."}, ensure_ascii=False)
        raise UserError(f"{where}: the row is {_JSON_TYPES[type(record)]}. Put one object on each line: {example}.")
    if field not in record:
        present = ", ".join(map(repr, list(record)[:20])) or "none"
        raise UserError(f"{where}: no field {field!r}. The row's fields are: {present}. Set data.field or fix the row.")
    text = record[field]
    if not isinstance(text, str):
        raise UserError(
            f"{where}: field {field!r} is {_JSON_TYPES[type(text)]}, not a string. Set data.field or fix the row."
        )
    if _SURROGATE.search(text):
        raise UserError(f"{where}: field {field!r} holds half of a \\u surrogate pair. Complete or remove the escape.")
    return text
