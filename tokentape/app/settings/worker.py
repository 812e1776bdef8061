"""How records are built."""

from pydantic import Field

from tokentape.app.settings.store import StoreSettings


class BuildSettings(StoreSettings):
    """For every command that may have to build records."""


class WorkerSettings(BuildSettings):
    build_after: float = Field(
        default=15,
        ge=0,
        description="Seconds without a call after which an unfinished trajectory's records are "
        "built in the background. A read never waits for this.",
    )
