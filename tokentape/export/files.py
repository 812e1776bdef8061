"""The files of one run, with their checksums, in a folder that appears whole or not at all.

Files are written into a hidden folder, under names that no reader's pattern matches. A disk then
renames the folder. S3 cannot, so there the files are copied, and the manifest, last, is the commit.
"""

import hashlib
import io
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from tokentape.capture_store.ingest.journal import sync_folder
from tokentape.formats.registry import Format, json_parts
from tokentape.model.jsonio import JsonObject

MANIFEST = "manifest.json"
_PARTIAL = ".partial"
# Seconds. The SDK gives up after 3 of silence, and a server that copies a shard is silent longer.
_S3_PATIENCE = {"connect_timeout": 10, "request_timeout": 600}


class ExportError(ValueError):
    """The export cannot be made as it was asked for. The message says what to do."""


class FileType(StrEnum):
    PARQUET = "parquet"
    JSONL = "jsonl"

    @classmethod
    def default_for(cls, format: Format) -> "FileType":
        return cls.PARQUET if format.shape.columns else cls.JSONL


class _LocalFolder:
    def __init__(self, path: Path) -> None:
        self.location = str(path)
        self._path, self._hidden = path, path.with_name(f".{path.name}{_PARTIAL}")
        # One level down, where DIR/*/*.parquet does not reach once the files have their names.
        self._staging = self._hidden / "files"

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        self._staging.mkdir(parents=True, exist_ok=True)
        with (self._staging / f"{name}{_PARTIAL}").open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    def publish(self, names: Sequence[str]) -> None:
        for name in names:
            (self._staging / f"{name}{_PARTIAL}").rename(self._staging / name)
        sync_folder(self._staging)
        self._staging.rename(self._path)
        # The cursor moves next, and must not outlast a power cut that the files do not.
        sync_folder(self._path.parent)

    def is_published(self) -> bool:
        return (self._path / MANIFEST).exists()

    def names_in_parent(self) -> list[str]:
        return [path.name for path in self._path.parent.iterdir()]

    def clean_up(self) -> None:
        """Remove all that the run has left, unless it is published."""
        if self._hidden.exists():
            shutil.rmtree(self._hidden)


class _S3Folder:
    def __init__(self, location: str) -> None:
        from pyarrow import fs  # Slow to import, and only this needs it.

        self.location = location
        self._path = location.removeprefix("s3://")
        parent, _, name = self._path.rpartition("/")
        if not parent.partition("/")[0]:
            raise ExportError("DIR names no bucket. Write s3://BUCKET/PREFIX.")
        self._staging = f"{parent}/.{name}{_PARTIAL}"
        environ = os.environ.get
        endpoint = environ("AWS_ENDPOINT_URL_S3") or environ("AWS_ENDPOINT_URL")
        region = environ("AWS_REGION") or environ("AWS_DEFAULT_REGION")
        if not (endpoint or region):
            region = fs.resolve_s3_region(parent.partition("/")[0])
        self._s3 = fs.S3FileSystem(endpoint_override=endpoint, region=region, **_S3_PATIENCE)

    def create(self, name: str) -> Any:
        return self._s3.open_output_stream(f"{self._staging}/{name}{_PARTIAL}")

    def publish(self, names: Sequence[str]) -> None:
        for name in names:
            self._s3.copy_file(f"{self._staging}/{name}{_PARTIAL}", f"{self._path}/{name}")

    def is_published(self) -> bool:
        return bool(self._s3.get_file_info(f"{self._path}/{MANIFEST}").is_file)

    def names_in_parent(self) -> list[str]:
        from pyarrow.fs import FileSelector

        found = self._s3.get_file_info(FileSelector(self._path.rpartition("/")[0]))
        return [info.base_name for info in found]

    def clean_up(self) -> None:
        from pyarrow import fs

        for path in (self._staging,) if self.is_published() else (self._path, self._staging):
            if self._s3.get_file_info(path).type == fs.FileType.Directory:
                self._s3.delete_dir(path)


Folder = _LocalFolder | _S3Folder


def open_folder(location: str) -> Folder:
    scheme, is_url, _ = location.partition("://")
    if is_url and scheme != "s3":
        raise ExportError(f"DIR is a folder or s3://BUCKET/PREFIX, not {scheme}://.")
    return _S3Folder(location) if is_url else _LocalFolder(Path(location).absolute())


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
        for part in chain(json_parts(row), [b"\n"]):
            self.write(part)
        self.rows += 1

    def describe(self) -> JsonObject:
        checksum = self._digest.hexdigest()
        return {"name": self.name, "rows": self.rows, "bytes": self.size, "sha256": checksum}


@contextmanager
def create(folder: Folder, name: str) -> Iterator[CheckedFile]:
    with folder.create(name) as file:
        yield CheckedFile(name, file)


def write_shards(
    folder: Folder,
    rows: Iterable[JsonObject],
    columns: JsonObject | None,
    file_type: FileType,
    size: int,
    stem: str = "part",
) -> list[JsonObject]:
    """Write the rows, beginning a new file whenever one is full, and describe the files."""
    shards: list[JsonObject] = []
    rest = iter(rows)
    for first in rest:
        with create(folder, f"{stem}-{len(shards):05}.{file_type}") as file:
            share = _until_full(file, chain([first], rest), size)
            if file_type is FileType.JSONL:
                for row in share:
                    file.write_line(row)
            else:
                from tokentape.export.parquet import write_parquet  # pyarrow is slow to import.

                assert columns is not None
                file.rows = write_parquet(file, columns, share, size)
        shards.append(file.describe())
    return shards


def _until_full(file: CheckedFile, rows: Iterator[JsonObject], size: int) -> Iterator[JsonObject]:
    for row in rows:
        yield row
        if file.size >= size:
            return
