"""Finds the rows at a `data.path`: in a file, a folder, or a data set on the hub."""

import contextlib
import os
import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parallelx.config.schema import DataConfig
from parallelx.config.validate import may_be_hub_id
from parallelx.data import folders
from parallelx.data.folders import EVALUATION_SPLITS, TABLE_FORMATS, Medium
from parallelx.data.text_files import TEXT_FORMATS, Row, format_of, read_text_file
from parallelx.errors import UserError, first_line, import_extra
from parallelx.utils import progress

_ROWS_AT_ONCE = 100
# The label of a row that `datasets` has no class for.
UNLABELLED = "-100"


@dataclass(frozen=True)
class Prompts:
    """`task.prompts`, as rows."""

    texts: list[str]
    path = "task.prompts"

    def rows(
        self, columns: Sequence[str], order: random.Random | None = None, medium: Medium = "text"
    ) -> Iterator[Row]:
        return (Row({columns[0]: text}, f"prompt {number}") for number, text in enumerate(self.texts, 1))

    def notes(self, columns: Sequence[str], medium: Medium) -> list[str]:
        return []


@dataclass(frozen=True)
class Source:
    """One split at one path. `splits` are the names that it may have there, the preferred one first."""

    path: str
    splits: tuple[str, ...]
    data: DataConfig
    # Whether a folder that has no splits will do.
    takes_unsplit: bool = True
    # The evaluation data, which must not be among a folder's files.
    held_out_path: str | None = None

    @classmethod
    def for_training(cls, data: DataConfig) -> "Source":
        return cls(str(data.path), (data.split,), data, data.split == "train", data.eval_path)

    @classmethod
    def for_evaluation(cls, data: DataConfig) -> "Source":
        splits = (data.eval_split,) if data.eval_split else (*EVALUATION_SPLITS, "valid", "val", "dev")
        return cls(str(data.eval_path or data.path), splits, data, not data.eval_split)

    def rows(
        self, columns: Sequence[str], order: random.Random | None = None, medium: Medium = "text"
    ) -> Iterator[Row]:
        """Stream the rows. `columns` are those that will be read. With `order`, a folder's files are shuffled."""
        split = None
        for row in self._rows(columns, order, medium):
            own = None if "split" in columns else folders.split_named(row.values.get("split"))
            if own and split and own != split:
                raise UserError(
                    f"{row.where}: the field 'split' says {own!r}, and in an earlier row {split!r}. Give each split "
                    "its own file, or remove the field to use all rows."
                )
            split = split or own
            yield row

    def notes(self, columns: Sequence[str], medium: Medium) -> list[str]:
        """A sentence on the files of a folder that give no rows."""
        folder = Path(self.path).expanduser()
        if not folder.is_dir() or self._saved_split(folder):
            return []
        files = folders.files_in(folder)
        used = self._chosen(files, folder, medium)
        if medium != "text" and format_of(used[0]) in TEXT_FORMATS:
            names = ((row.folder, value) for row in self.rows(columns, medium=medium) for value in row.values.values())
            used += [Path(os.path.normpath(parent / name.strip())) for parent, name in names if isinstance(name, str)]
        if not (left := sorted(set(files) - set(used))):
            return []
        names_left = ", ".join(str(path.relative_to(folder)) for path in left[:5])
        if len(left) > 5:
            names_left += ", ..."
        return [f"{len(left)} of the {len(files)} files in {folder} give no {self.splits[0]} rows: {names_left}."]

    def _rows(self, columns: Sequence[str], order: random.Random | None, medium: Medium) -> Iterator[Row]:
        path = Path(self.path).expanduser()
        if path.is_dir():
            return self._folder(path, columns, order, medium)
        if path.exists() and not self.takes_unsplit:
            raise UserError(f"{path} is one file, and has no split {self.splits[0]!r}. Give each split its own file.")
        if path.exists():
            return self._file(path, columns)
        if not may_be_hub_id(self.path):
            raise UserError(f"{path.absolute()} does not exist. Check data.path.")
        with _explained(self.path, "is not a file or folder, and cannot be loaded from the hub"):
            splits = _datasets().load_dataset(self.path, self.data.subset, streaming=True)
        return _table(splits[self._split_among(splits)], self.path)

    def _file(self, path: Path, columns: Collection[str]) -> Iterator[Row]:
        if (kind := format_of(path)) in TEXT_FORMATS:
            return read_text_file(path, columns, self.data.encoding, cuts_lines=not self.data.pack)
        if path.suffix.lower() not in TABLE_FORMATS:
            formats = ", ".join([*TEXT_FORMATS, *TABLE_FORMATS])
            raise UserError(f"{path} is in no format that parallelx reads. Save it as one of {formats}.")
        with _explained(path, "cannot be read"):
            # The name is taken as a pattern.
            pattern = str(path.absolute()).replace("[", "[[]")
            dataset = _datasets().load_dataset(kind[1:], data_files=pattern, split="train", streaming=True)
        return _table(dataset, str(path), path.parent)

    def _folder(
        self, folder: Path, columns: Collection[str], order: random.Random | None, medium: Medium
    ) -> Iterator[Row]:
        if saved := self._saved_split(folder):
            with _explained(saved, "cannot be read"):
                dataset = _datasets().load_from_disk(str(saved))
            yield from _table(dataset, str(saved), saved)
            return
        files = self._chosen(folders.files_in(folder), folder, medium)
        are_media = folders.is_media(files[0])
        classes = folders.classes_by_folder(files, folder) if are_media else {}
        if order:
            order.shuffle(files)
        for path in files:
            if are_media:
                label = {"label": classes[path.parent]} if path.parent in classes else {}
                yield Row({"file_name": path.name, **label}, str(path), path.parent)
            else:
                yield from self._file(path, columns)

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

    def _chosen(self, files: list[Path], folder: Path, medium: Medium) -> list[Path]:
        """This split's files. If none is named for it, those whose names give no split may be taken."""
        if not (files := folders.files_with_rows(files, medium)):
            raise UserError(f"{folder} holds no data files, images or audio. Check data.path.")
        named = {self.data.split, self.data.eval_split or "train"} - {"train"}
        by_split = folders.files_by_split(files, folder, named)
        unsplit = by_split.pop("", [])
        held_out = self._held_out(files, folder)
        if unsplit and self.takes_unsplit and by_split.keys().isdisjoint(self.splits):
            chosen = unsplit
        else:
            chosen = by_split[self._split_among(by_split)]
            formats = {format_of(path) for path in chosen}
            alike = [path for path in unsplit if format_of(path) in formats or folders.is_media(path)]
            if self.splits == ("train",) and (others := [path for path in alike if path not in held_out]):
                if len(by_split) > 1 or held_out:
                    raise UserError(
                        f"{chosen[0]} is named for training and {others[0]} for no split, so it is unclear whether to "
                        "train on both. Point data.path at the training data alone, or put the rest in train/ too."
                    )
                # There is no other split, so "train" is just a word in a file's name.
                chosen = sorted(chosen + others)
        # Evaluating on the whole folder is the user's choice. Training on a part that was set aside is a slip.
        if not held_out.isdisjoint(chosen):
            raise UserError(
                f"data.eval_path={self.held_out_path} lies in data.path, so it would be trained on. "
                "Move it out, or name it eval, validation or test."
            )
        return chosen

    def _held_out(self, files: list[Path], folder: Path) -> set[Path]:
        """The files of the evaluation data, if that is a part of the folder."""
        if not self.held_out_path:
            return set()
        held_out, top = Path(self.held_out_path).expanduser().resolve(), folder.resolve()
        if top not in held_out.parents:
            return set()
        inner = folder / held_out.relative_to(top)
        return {path for path in files if path.is_relative_to(inner)}

    def _split_among(self, present: Collection[str]) -> str:
        if split := next((split for split in self.splits if split in present), None):
            return split
        raise UserError(
            f"{self.path} has no split {self.splits[0]!r}. Its splits are: {', '.join(sorted(present)) or 'none'}. "
            "Set data.split or data.eval_split."
        )


def _is_saved_dataset(folder: Path) -> bool:
    return all(os.path.exists(folder / name) for name in ("state.json", "dataset_info.json"))


def _table(dataset: Any, name: str, folder: Path = Path()) -> Iterator[Row]:
    """The rows of a `datasets` data set, with classes by name. Read as Arrow, images and audio stay undecoded."""
    features = dataset.features or {}
    classes = {column: feature.names for column, feature in features.items() if hasattr(feature, "names")}
    with _explained(name, "cannot be read"):
        tables = dataset.with_format("arrow").iter(_ROWS_AT_ONCE)
        for number, values in enumerate((row for table in tables for row in table.to_pylist()), 1):
            for column, names in classes.items():
                if values[column] is not None:
                    values[column] = names[values[column]] if values[column] >= 0 else UNLABELLED
            yield Row(values, f"{name}, row {number}", folder, classes, from_table=True)


def _datasets() -> Any:
    datasets = import_extra("datasets", "finetune", "Reading Parquet files and the hub's data sets")
    datasets.disable_progress_bars()
    return datasets


@contextlib.contextmanager
def _explained(name: object, problem: str) -> Iterator[None]:
    try:
        progress.report()
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{name} {problem} ({first_line(error)}). Check data.path.") from error
