"""What the names in a data folder say: which split a file is in, and which class an image or a sound."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from parallelx.errors import UserError

_SPELLINGS = {"training": "train", "valid": "validation", "val": "validation", "dev": "validation"}
_SPELLINGS |= {"evaluation": "eval", "testing": "test"}
EVALUATION_SPLITS = ("validation", "eval", "test")


def files_by_split(
    files: list[Path], folder: Path, named: Collection[str], *, are_media: bool
) -> dict[str, list[Path]]:
    """Group files by the last word in their path that names a split, or under "" if none does.

    `named` are split names that the user gave, which count beside the usual ones.
    """
    words = sorted({*named, *_SPELLINGS, "train", *EVALUATION_SPLITS}, key=len, reverse=True)
    pattern = re.compile(rf"(?<![a-z])({'|'.join(re.escape(word.lower()) for word in words)})(?![a-z])")
    as_given = {name.lower(): name for name in named}
    # A class may be called train. An image's own folder is a split only if all such folders are.
    are_classes = are_media and not all(pattern.fullmatch(path.parent.name.lower()) for path in files)
    found: dict[str, list[Path]] = {}
    for path in files:
        parts = path.relative_to(folder).parts
        word = ["", *pattern.findall("/".join(parts[: len(parts) - are_media - are_classes]).lower())][-1]
        found.setdefault(as_given.get(word) or _SPELLINGS.get(word, word), []).append(path)
    return found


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
