"""Which files of a data folder a job reads, and what their names say: a split, or the class of a media file."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from parallelx.data.text_files import TEXT_FORMATS, format_of
from parallelx.errors import UserError
from parallelx.result import FILE_NAME
from parallelx.utils.ownership import Ledger

Medium = Literal["text", "image", "audio"]

EVALUATION_SPLITS = ("validation", "eval", "test")
TABLE_FORMATS = (".parquet", ".arrow")
_READABLE = {
    "text": (*TEXT_FORMATS, *TABLE_FORMATS),
    "image": (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    "audio": (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aiff", ".aif"),
}
# Among documents, images or audio files, a file in one of these formats is surely meant as data too.
_UNREADABLE = {
    "text": (".md", ".rst", ".tex", ".html", ".htm", ".pdf", ".doc", ".docx", ".odt", ".rtf", ".epub"),
    "image": (".heic", ".heif", ".jxl", ".svg", ".dng", ".dcm"),
    "audio": (".m4a", ".aac", ".wma", ".webm", ".amr", ".mp4"),
}
_NO_DATA = ("readme", "license", "licence")
_SPELLINGS = {"training": "train", "valid": "validation", "val": "validation", "dev": "validation"}
_SPELLINGS |= {"evaluation": "eval", "testing": "test", "holdout": "holdout", "heldout": "holdout"}
# These words, like numbers, are ignored in a name: train_part_1 means the same as train.
_FILLERS = {"of", "part", "shard", "data", "dataset", "set", "split"}


def files_in(folder: Path) -> list[Path]:
    """Every file below the folder, through links too, but for hidden ones, READMEs and licences."""
    return sorted(_walk(folder, ()))


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        return
    try:
        for path in folder.iterdir():
            if path.name.startswith(".") or path.name in ("__MACOSX", "__pycache__"):
                continue
            if path.is_dir():
                yield from _walk(path, (*above, real))
            elif path.stem.lower() in _NO_DATA and path.suffix.lower() in ("", ".txt", ".md", ".rst"):
                continue
            # A broken link is reported when it is read.
            elif path.is_file() or not path.exists():
                yield path
    except OSError as error:
        raise UserError(f"{folder} cannot be listed ({error.strerror}). Allow reading it, or move it out.") from error


def is_media(path: Path) -> bool:
    return path.suffix.lower() in (*_READABLE["image"], *_READABLE["audio"])


def files_with_rows(files: list[Path], medium: Medium) -> list[Path]:
    """The files that give a model of this medium its rows: tables, or else the media files themselves.

    Where there are none, it takes those of another medium, whose first row then says what it lacks.
    """
    tables = [path for path in files if format_of(path) in _READABLE["text"]]
    media = [path for path in files if is_media(path)]
    if medium == "text":
        chosen = tables or media
    else:
        metadata = [path for path in tables if path.name.lower().startswith("metadata.")]
        with_bytes = [path for path in tables if format_of(path) in TABLE_FORMATS]
        own = [path for path in media if path.suffix.lower() in _READABLE[medium]]
        chosen = metadata or with_bytes or own or tables or media
    for path in chosen:
        if path.name == FILE_NAME and not Ledger(path.parent, "job").is_new:
            raise UserError(
                f"{path.parent} is a job's folder, and its files would be read as rows. Put the data in a folder of "
                "its own, with no hydra.run.dir or outputs/ inside."
            )
    if all(is_media(path) or format_of(path) == ".txt" for path in chosen):
        for path in files:
            if format_of(path) in _UNREADABLE[medium]:
                fix = f"Convert it to {_READABLE[medium][0]}, or move it out"
                raise UserError(f"{path} is in no format that parallelx reads. {fix}.")
    return chosen


@dataclass(frozen=True)
class _Name:
    """The name of a file or folder: the last word in it that could be a split, and its other words."""

    split: str
    others: tuple[str, ...]
    is_at_an_end: bool = False


def files_by_split(files: list[Path], folder: Path, named: Collection[str]) -> dict[str, list[Path]]:
    """Group files by their split, or under "" if they have none. `named` are the splits that the user asked for.

    A word such as "train" is a split where it stands alone (train-001), where it tells two names apart (imdb_train
    and imdb_test), or where every file has one at an end of its name. Elsewhere it is a word in a title.
    """
    words = sorted({*named, *_SPELLINGS, "train", *EVALUATION_SPLITS}, key=len, reverse=True)
    pattern = re.compile(rf"(?<![a-z])({'|'.join(re.escape(word.lower()) for word in words)})(?:data|set)?(?![a-z])")
    splits = _SPELLINGS | {name.lower(): name for name in named}
    # A class may be called train. An image's own folder is a split only if all such folders are, or if other
    # images lie deeper, as with train/cat/1.jpg beside test/1.jpg.
    are_media = is_media(files[0])
    are_classes = are_media and not all(pattern.fullmatch(path.parent.name.lower()) for path in files)
    depth = max(len(path.parts) for path in files)
    names: dict[Path, list[_Name]] = {}
    for path in files:
        parts = path.relative_to(folder).parts
        if are_media:
            parts = parts[: -2 if are_classes and len(path.parts) == depth else -1]
        else:
            parts = (*parts[:-1], path.name[: path.name.lower().rindex(format_of(path))])
        names[path] = [_parsed(part, pattern, splits) for part in parts]

    marks = _split_marks(list(names.values()), named)
    found: dict[str, list[Path]] = {}
    for path in files:
        # A name that is only a split wins over a longer one. Among equals, the innermost wins.
        own = sorted((name for name in names[path] if name in marks), key=lambda name: not name.others)
        found.setdefault(own[-1].split if own else "", []).append(path)
    return found


def _parsed(name: str, pattern: re.Pattern, splits: dict[str, str]) -> _Name:
    def words(text: str) -> list[str]:
        return [word for word in re.findall(r"[^\W\d_]+", text) if word not in _FILLERS]

    name = name.lower()
    if not (matches := list(pattern.finditer(name))):
        return _Name("", tuple(words(name)))
    last = matches[-1]
    before, after = words(name[: last.start()]), words(name[last.end() :])
    return _Name(splits.get(last[1], last[1]), (*before, *after), is_at_an_end=not (before and after))


def _split_marks(paths: list[list[_Name]], named: Collection[str]) -> set[_Name]:
    """The names in which the word does stand for a split."""
    names = {name for path in paths for name in path}
    variants: dict[tuple[str, ...], set[str]] = {}
    for name in names:
        variants.setdefault(name.others, set()).add(name.split)
    marks = {name for name in names if name.split and (not name.others or len(variants[name.others]) > 1)}
    at_ends = {name for name in names if name.is_at_an_end}
    if all(at_ends.intersection(path) for path in paths) and {name.split for name in at_ends} > {"train"}:
        marks |= at_ends
    missing = set(named) - {name.split for name in marks}
    return marks | {name for name in names if name.split in missing}


def classes_by_folder(files: list[Path], folder: Path) -> dict[Path, str]:
    """The class of the files in each subfolder, which is its name."""
    parents = {path.parent for path in files}
    top = Path(os.path.commonpath(parents))
    if deep := sorted(parent for parent in parents if top not in (parent, parent.parent)):
        raise UserError(
            f"{deep[0]} lies more than one level below {top}, so it is unclear which folder names its class. "
            "Keep one folder for each class, or list the files in a metadata.csv."
        )
    return {parent: parent.name for parent in parents if parent != folder and (parent != top or len(parents) == 1)}


def split_named(value: object) -> str | None:
    """The split that a word stands for, if it is one of the usual ones."""
    word = value.strip().lower() if isinstance(value, str) else ""
    word = _SPELLINGS.get(word, word)
    return word if word in ("train", *EVALUATION_SPLITS) else None
