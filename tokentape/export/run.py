"""One export: the records that pass the filters, as a file that appears whole or not at all."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tokentape.export.files import FileType, write_rows
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import column_text, new_id
from tokentape.model.trajectory import Filters
from tokentape.worker.reader import RecordReader


@dataclass(slots=True)
class Exported:
    path: Path
    trajectories: int = 0
    without_records: int = 0
    records: int = 0
    loss_tokens: int = 0


def export(reader: RecordReader, folder: Path, file_type: FileType, filters: Filters) -> Exported:
    result = Exported(folder / f"{new_id('records')}.{file_type}")

    def rows() -> Iterator[JsonObject]:
        for built in reader.snapshot(filters):
            result.trajectories += 1
            result.without_records += not built.records
            for record in built.records:
                if filters.model is None or column_text(record.model) == column_text(filters.model):
                    result.records += 1
                    result.loss_tokens += int(record.loss_mask.sum())
                    yield record.to_json()

    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f".{result.path.name}.partial"
    try:
        with partial.open("wb") as file:
            write_rows(file, file_type, rows())
        partial.rename(result.path)
    finally:
        partial.unlink(missing_ok=True)
    return result
