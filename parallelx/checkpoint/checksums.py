"""The checksums inside a checkpoint's files. They need no torch.

Each file carries its own, so no rank needs another's, and a file that another tool replaces leaves no stale one behind.
Files without one are those of earlier releases, or of other tools.
"""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from parallelx.errors import UserError
from parallelx.utils import progress

# The key in a safetensors file's metadata, and in state.json.
CHECKSUM = "parallelx checksum"
_METADATA = "__metadata__"
_BLOCK_BYTES = 2**24
# The limit of the safetensors format.
_LONGEST_HEADER = 10**8

# A tensor's name, its shape, and its bytes in blocks.
RawTensor = tuple[str, Iterable[int], Iterable[Any]]


def of_tensors(tensors: Iterable[RawTensor], metadata: Mapping[str, str]) -> str:
    total = _of_json(metadata)
    for name, shape, blocks in sorted(tensors, key=lambda tensor: tensor[0]):
        total = zlib.crc32(f"{name}{list(shape)}".encode(), total)
        for block in blocks:
            total = zlib.crc32(block, total)
    return f"{total:08x}"


def of_file(path: Path) -> str:
    """A checksum of all the bytes of any file."""
    total = 0
    with path.open("rb") as file:
        for block in _blocks(file, 0, path.stat().st_size):
            total = zlib.crc32(block, total)
    return f"{total:08x}"


def signed(state: Mapping[str, Any]) -> str:
    """The state as JSON, with its checksum."""
    return json.dumps({**state, CHECKSUM: _of_json(json.loads(json.dumps(state)))})


def verify_state(state: dict[str, Any], path: Path) -> None:
    if CHECKSUM in state and state[CHECKSUM] != _of_json(state):
        raise _damaged(path)


def verify_tensors(path: Path) -> None:
    """Raise UserError unless the safetensors file matches its checksum, if it has one."""
    try:
        with path.open("rb") as file:
            header, start = _read_header(file)
            metadata = header.pop(_METADATA, {})
            tensors = [
                (name, entry["shape"], _blocks(file, *(start + offset for offset in entry["data_offsets"])))
                for name, entry in header.items()
            ]
            is_whole = CHECKSUM not in metadata or metadata[CHECKSUM] == of_tensors(tensors, metadata)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(path) from error
    if not is_whole:
        raise _damaged(path)


def has_checksum(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return CHECKSUM in _read_header(file)[0].get(_METADATA, {})
    except (OSError, ValueError, AttributeError):
        return False


def sort_metadata(path: Path) -> None:
    """Make equal saves equal files: safetensors writes the metadata's keys in a random order."""
    with path.open("r+b") as file:
        header, start = _read_header(file)
        header[_METADATA] = dict(sorted(header[_METADATA].items()))
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode().ljust(start - 8)
        assert len(text) == start - 8
        file.seek(8)
        file.write(text)


def _of_json(values: Mapping[str, Any]) -> int:
    rest = {key: value for key, value in values.items() if key != CHECKSUM}
    return zlib.crc32(json.dumps(rest, sort_keys=True).encode())


def _read_header(file: IO[bytes]) -> tuple[dict[str, Any], int]:
    """A safetensors file's header, and where its data starts."""
    length = int.from_bytes(file.read(8), "little")
    return json.loads(file.read(min(length, _LONGEST_HEADER))), 8 + length


def _blocks(file: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    file.seek(start)
    while start < end and (block := file.read(min(_BLOCK_BYTES, end - start))):
        start += len(block)
        progress.report()
        yield block


def _damaged(path: Path) -> UserError:
    return UserError(f"{path} is damaged: it does not match its checksum. Copy it again, or use an earlier checkpoint.")
