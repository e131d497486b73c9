"""A place in the data, from which a run can resume, and what became of the rows before it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DataPosition:
    """After so many rows of an epoch."""

    epoch: int = 0
    rows: int = 0
    # If the last of those rows was split for packing and has parts left, how many were taken.
    parts: int = 0
    # Of this epoch's rows so far, to notice data that has changed.
    checksum: int = 0
    # Of the whole first epoch, once that is over.
    first_checksum: int = 0
    # Of the image or audio files that the first epoch's rows so far name. A run of an earlier release has none.
    files_checksum: int = 0
    # These count the rows of the first epoch.
    rows_read: int = 0
    rows_cut: int = 0
    rows_with_cut_targets: int = 0
    rows_split: int = 0
    rows_without_targets: int = 0
    rows_with_unknown_targets: int = 0

    def notes(self, length: int | str, rows: str = "rows") -> list[str]:
        """A sentence for each kind of row that did not reach the model as it was written."""
        lost = f", and {self.rows_with_cut_targets} of them lost target tokens" if self.rows_with_cut_targets else ""
        counts = {
            f"were cut to {length} tokens{lost}": self.rows_cut,
            f"were split into parts of {length} tokens": self.rows_split,
            "had no label or no target token, and were left out": self.rows_without_targets,
            "teach the model to write its unknown token, for characters that it lacks": self.rows_with_unknown_targets,
        }
        return [f"{count} of {self.rows_read} {rows} {fate}." for fate, count in counts.items() if count]
