"""Finds the rows at a `data.path`: in a file, a folder, or a data set on the hub."""

import contextlib
import os
import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parallelx.config.schema import DataConfig
from parallelx.config.validate import may_be_hub_id
from parallelx.data.folders import EVALUATION_SPLITS, classes_by_folder, files_by_split
from parallelx.data.text_files import TEXT_FORMATS, Row, format_of, read_text_file
from parallelx.errors import UserError, first_line
from parallelx.utils import progress
from parallelx.utils.extras import import_extra

MEDIA_SUFFIXES = {
    **dict.fromkeys([".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff"], "image"),
    **dict.fromkeys([".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff"], "audio"),
}
_TABLE_FORMATS = (".parquet", ".arrow")
_NO_DATA = ("readme", "license", "licence", "notice", "copying")
_ROWS_AT_ONCE = 100


@dataclass(frozen=True)
class Source:
    """One split at one path. `splits` are the names that it may have there, the preferred one first."""

    path: str
    splits: tuple[str, ...]
    subset: str | None = None
    encoding: str | None = None
    # Whether a folder that has no splits will do.
    takes_unsplit: bool = True
    # The name of the split that is kept for evaluation.
    held_out: str | None = None
    # The evaluation data, which must not be among a folder's files.
    held_out_path: str | None = None

    @classmethod
    def for_training(cls, data: DataConfig) -> "Source":
        splits, is_default = (data.split,), data.split == "train"
        return cls(str(data.path), splits, data.subset, data.encoding, is_default, data.eval_split, data.eval_path)

    @classmethod
    def for_evaluation(cls, data: DataConfig) -> "Source":
        splits = (data.eval_split,) if data.eval_split else (*EVALUATION_SPLITS, "valid", "val", "dev")
        return cls(str(data.eval_path or data.path), splits, data.subset, data.encoding, not data.eval_split)

    def rows(self, columns: Collection[str], order: random.Random | None = None) -> Iterator[Row]:
        """Stream the rows. `columns` are those that will be read. With `order`, a folder's files are shuffled."""
        path = Path(self.path).expanduser()
        if path.is_dir():
            return self._folder(path, columns, order)
        if path.exists() and not self.takes_unsplit:
            raise UserError(f"{path} is one file, and has no split {self.splits[0]!r}. Give each split its own file.")
        if path.exists():
            return self._file(path, columns)
        if not may_be_hub_id(self.path):
            raise UserError(f"{path.absolute()} does not exist. Check data.path.")
        with _explained(self.path, "is not a file or folder, and cannot be loaded from the hub"):
            splits = _datasets().load_dataset(self.path, self.subset, streaming=True)
        return _table(splits[self._split_among(splits)], self.path)

    def _file(self, path: Path, columns: Collection[str]) -> Iterator[Row]:
        if (kind := format_of(path)) in TEXT_FORMATS:
            return read_text_file(path, columns, self.encoding)
        if path.suffix.lower() not in _TABLE_FORMATS:
            formats = ", ".join([*TEXT_FORMATS, *_TABLE_FORMATS])
            raise UserError(f"{path} is in no format that parallelx reads. Save it as one of {formats}.")
        with _explained(path, "cannot be read"):
            # The name is taken as a pattern.
            pattern = str(path.absolute()).replace("[", "[[]")
            dataset = _datasets().load_dataset(kind[1:], data_files=pattern, split="train", streaming=True)
        return _table(dataset, str(path), path.parent)

    def _folder(self, folder: Path, columns: Collection[str], order: random.Random | None) -> Iterator[Row]:
        if saved := self._saved_split(folder):
            with _explained(saved, "cannot be read"):
                dataset = _datasets().load_from_disk(str(saved))
            yield from _table(dataset, str(saved), saved)
            return
        files = sorted(path for path in folder.rglob("*") if path.is_file() and not _is_ignored(path, folder))
        media = [path for path in files if path.suffix.lower() in MEDIA_SUFFIXES]
        tables = [path for path in files if format_of(path) in (*TEXT_FORMATS, *_TABLE_FORMATS)]
        if media:
            tables = [path for path in tables if path.name.startswith("metadata.")]
        if not (tables or media):
            raise UserError(f"{folder} holds no data files, images or sounds. Check data.path.")
        files = self._of_split(tables or media, folder, are_media=not tables)
        self._refuse_held_out(files, folder)
        classes = {} if tables else classes_by_folder(files, folder)
        if order:
            order.shuffle(files)
        for path in files:
            if tables:
                yield from self._file(path, columns)
            else:
                label = {"label": classes[path.parent]} if path.parent in classes else {}
                yield Row({"file_name": path.name, **label}, str(path), path.parent)

    def _saved_split(self, folder: Path) -> Path | None:
        """Where this split lies, if `datasets` wrote the folder with `save_to_disk`."""
        if _is_saved_dataset(folder):
            if not self.takes_unsplit:
                raise UserError(f"{folder} is one data set, and has no split {self.splits[0]!r}. Save a DatasetDict.")
            return folder
        saved = {path.name for path in folder.iterdir() if _is_saved_dataset(path)}
        if (folder / "dataset_dict.json").exists() or not saved.isdisjoint(self.splits):
            return folder / self._split_among(saved)
        return None

    def _refuse_held_out(self, files: list[Path], folder: Path) -> None:
        """Evaluating on the whole folder is the user's choice. Training on a part that was set aside is a slip."""
        if not self.held_out_path:
            return
        held_out, top = Path(self.held_out_path).expanduser().resolve(), folder.resolve()
        if top in held_out.parents:
            inner = folder / held_out.relative_to(top)
            if any(path.is_relative_to(inner) for path in files):
                raise UserError(
                    f"data.eval_path={self.held_out_path} lies in data.path, so it would be trained on. "
                    "Move it out, or put the word eval, validation or test in its name."
                )

    def _of_split(self, files: list[Path], folder: Path, *, are_media: bool) -> list[Path]:
        """This split's files. If none is named for it, those whose names give no split may be taken."""
        by_split = files_by_split(files, folder, [*self.splits, *filter(None, [self.held_out])], are_media=are_media)
        unsplit = by_split.pop("", None)
        if unsplit and self.takes_unsplit and by_split.keys().isdisjoint(self.splits):
            return unsplit
        return by_split[self._split_among(by_split)]

    def _split_among(self, present: Collection[str]) -> str:
        if split := next((split for split in self.splits if split in present), None):
            return split
        raise UserError(
            f"{self.path} has no split {self.splits[0]!r}. Its splits are: {', '.join(sorted(present)) or 'none'}. "
            "Set data.split or data.eval_split."
        )


def _is_saved_dataset(folder: Path) -> bool:
    return all(os.path.exists(folder / name) for name in ("state.json", "dataset_info.json"))


def _is_ignored(path: Path, folder: Path) -> bool:
    is_note = path.suffix.lower() == ".txt" and path.stem.lower() in _NO_DATA
    return is_note or any(part.startswith((".", "__")) for part in path.relative_to(folder).parts)


def _table(dataset: Any, name: str, folder: Path = Path()) -> Iterator[Row]:
    """The rows of a `datasets` data set, with classes by name. Read as Arrow, images and sounds stay undecoded."""
    features, number = dataset.features or {}, 0
    classes = {column: feature.names for column, feature in features.items() if hasattr(feature, "names")}
    with _explained(name, "cannot be read"):
        for table in dataset.with_format("arrow").iter(_ROWS_AT_ONCE):
            for values in table.to_pylist():
                number += 1
                for column, names in classes.items():
                    values[column] = names[values[column]] if values[column] in range(len(names)) else None
                yield Row(values, f"{name}, row {number}", folder)


def _datasets() -> Any:
    datasets = import_extra("datasets", "finetune", "Reading Parquet files and the hub's data sets")
    datasets.disable_progress_bars()
    return datasets


@contextlib.contextmanager
def _explained(name: object, trouble: str) -> Iterator[None]:
    try:
        progress.report()
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{name} {trouble} ({first_line(error)}). Check data.path.") from error
