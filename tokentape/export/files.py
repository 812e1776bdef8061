"""Writing rows to files of bounded size, with their checksums."""

import hashlib
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from tokentape.export.folder import Folder
from tokentape.export.request import ExportRequest, FileType
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject


class CheckedFile(io.RawIOBase):
    """Measures what passes through it."""

    def __init__(self, name: str, file: Any) -> None:
        self.name, self.size, self.rows = name, 0, 0
        self._file, self._digest = file, hashlib.sha256()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._file.write(data)
        self._digest.update(data)
        self.size += len(data)
        return len(data)

    def write_line(self, row: JsonObject) -> None:
        self.write(jsonio.dumps_strict(row) + b"\n")
        self.rows += 1

    def describe(self) -> JsonObject:
        checksum = self._digest.hexdigest()
        return {"name": self.name, "rows": self.rows, "bytes": self.size, "sha256": checksum}


@contextmanager
def create(folder: Folder, name: str) -> Iterator[CheckedFile]:
    with folder.create(name) as file:
        yield CheckedFile(name, file)


def write_shards(
    folder: Folder, request: ExportRequest, rows: Iterable[JsonObject]
) -> list[JsonObject]:
    """Write the rows, beginning a new file whenever one is full, and describe the files."""
    shards: list[JsonObject] = []
    rest = iter(rows)
    for first in rest:
        with create(folder, f"part-{len(shards):05}.{request.file_type}") as file:
            share = _until_full(file, chain([first], rest), request.shard_bytes)
            if request.file_type is FileType.JSONL:
                for row in share:
                    file.write_line(row)
            else:
                from tokentape.export.parquet import write_parquet  # pyarrow is slow to import.

                columns = request.options.format.shape.columns
                assert columns is not None
                file.rows = write_parquet(file, columns, share, request.shard_bytes)
        shards.append(file.describe())
    return shards


def _until_full(file: CheckedFile, rows: Iterator[JsonObject], size: int) -> Iterator[JsonObject]:
    for row in rows:
        yield row
        if file.size >= size:
            return
