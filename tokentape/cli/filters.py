"""The REST filters as command-line options."""

from pydantic import Field, field_validator

from tokentape.app.settings.store import Settings
from tokentape.model import clock
from tokentape.model.trajectory import Filters


class FilterOptions(Settings):
    model: str | None = Field(default=None, description="Only this model.")
    run: str | None = Field(default=None, description="Only this run.")
    group: str | None = Field(default=None, description="Only this group.")
    since: str | None = Field(default=None, description="Begun at or after this ISO 8601 time.")
    until: str | None = Field(default=None, description="Begun before this ISO 8601 time.")
    min_reward: float | None = Field(
        default=None, allow_inf_nan=False, description="With at least this reward."
    )
    max_reward: float | None = Field(
        default=None, allow_inf_nan=False, description="With at most this reward."
    )
    finished: bool | None = Field(default=None, description="Only finished, or only unfinished.")
    metadata: list[str] | None = Field(
        default=None, description="KEY=VALUE that the metadata must hold. May be repeated."
    )

    @field_validator("since", "until")
    @classmethod
    def _check_time(cls, text: str | None) -> str | None:
        if text is not None:
            clock.from_iso(text)
        return text

    @field_validator("metadata")
    @classmethod
    def _check_pairs(cls, pairs: list[str] | None) -> list[str] | None:
        for pair in pairs or ():
            if "=" not in pair:
                raise ValueError(f"expected KEY=VALUE, got {pair!r}")
        return pairs

    def to_filters(self) -> Filters:
        pairs = (pair.partition("=") for pair in self.metadata or ())
        return Filters(
            **self.model_dump(exclude={"since", "until", "metadata"}),
            since=clock.from_iso(self.since) if self.since else None,
            until=clock.from_iso(self.until) if self.until else None,
            metadata=tuple((key, value) for key, _, value in pairs),
        )
