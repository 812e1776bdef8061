"""Everything that `tokentape serve` takes."""

from pydantic import Field

from tokentape.app.settings.proxy import ProxySettings
from tokentape.app.settings.worker import WorkerSettings


class ServerSettings(WorkerSettings, ProxySettings):
    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    port: int = Field(default=8400, ge=0, le=65535, description="The port. 0 takes a free one.")
    no_worker: bool = Field(
        default=False, description="Build no records in the background, only when they are read."
    )
