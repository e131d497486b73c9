"""What a check leaves in --out. It replaces only what an earlier check wrote there."""

import itertools
from pathlib import Path

from parallelx.check.folder import RecordFolder
from parallelx.errors import UserError
from parallelx.result import FILE_NAME, Result
from parallelx.utils.redaction import redact_bytes

_LOG_HEADER = b"# parallelx check\n"
_BYTES_AT_ONCE = 2**20


def remove_earlier_result(out: Path) -> None:
    """An earlier check's verdict must not outlive this one's being killed. Raises UserError for any other result."""
    file = out / FILE_NAME
    try:
        task = Result.load(file).config.get("task")
    except UserError:
        task = None
    is_a_checks = isinstance(task, dict) and task.get("name") == "check"
    if not is_a_checks and (file.exists() or file.is_symlink()):
        raise UserError(f"{file} is not a check's result, and would be replaced. Choose another --out.")
    file.unlink(missing_ok=True)


def keep_logs(record: RecordFolder, suffix: str = "") -> None:
    """Copy the record's logs into logs/ beside it, without secrets. A name that is another file's gets a number."""
    logs = record.path.with_name("logs")
    logs.mkdir(exist_ok=True)
    for log in record.path.glob("*.log"):
        numbers = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        target = next(filter(_is_free, (logs / f"{log.stem}{suffix}{number}.log" for number in numbers)))
        with log.open("rb") as source, target.open("wb") as file:
            file.write(_LOG_HEADER)
            while lines := source.readlines(_BYTES_AT_ONCE):
                file.write(redact_bytes(b"".join(lines)))


def _is_free(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return not (path.is_symlink() or path.exists())
    with path.open("rb") as file:
        return file.read(len(_LOG_HEADER)) == _LOG_HEADER
