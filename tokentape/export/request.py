"""What an export is asked to write."""

from dataclasses import dataclass, field
from enum import StrEnum

from tokentape.formats.registry import Format, FormatOptions
from tokentape.model import clock
from tokentape.model.fields import Fields
from tokentape.model.jsonio import JsonObject
from tokentape.model.trajectory import Filters

DEFAULT_IDLE_SECONDS = 900
DEFAULT_SHARD_MB = 256

_FILTERS = Fields("model run group since until min_reward max_reward finished metadata")


class ExportError(ValueError):
    """The export cannot be made as it was asked for. The message says what to do."""


class FileType(StrEnum):
    PARQUET = "parquet"
    JSONL = "jsonl"

    @classmethod
    def default_for(cls, format: Format) -> "FileType":
        return cls.PARQUET if format.shape.columns else cls.JSONL


@dataclass(frozen=True, slots=True)
class ExportRequest:
    destination: str
    """A folder or an s3:// address, in which the run makes a folder of its own."""
    file_type: FileType = FileType.PARQUET
    options: FormatOptions = field(default_factory=FormatOptions)
    filters: Filters = field(default_factory=Filters)
    cursor: str | None = None
    idle_seconds: float = 0
    """How long an unfinished trajectory must have been left alone."""
    shard_bytes: int = DEFAULT_SHARD_MB << 20

    def __post_init__(self) -> None:
        if self.file_type is FileType.PARQUET and not self.options.format.shape.columns:
            raise ExportError(f"The format {self.options.format} has no fixed columns. Use jsonl.")

    def settings(self) -> JsonObject:
        """Return all that decides which rows there are and how they are read, as plain JSON."""
        filters = _FILTERS.dump(self.filters)
        filters["metadata"] = (
            sorted(f"{key}={value}" for key, value in self.filters.metadata) or None
        )
        filters = {name: value for name, value in filters.items() if value is not None}
        filters |= {name: clock.to_iso(filters[name]) for name in {"since", "until"} & {*filters}}
        return {
            "format": self.options.format.value,
            "file_type": self.file_type.value,
            "filters": filters,
            "max_tokens": self.options.max_tokens,
            "include": sorted(kind.value for kind in self.options.include),
            "scale_advantages": self.options.scale_advantages,
        }
