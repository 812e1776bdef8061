"""Everything that `tokentape serve` takes."""

import ipaddress
from typing import Annotated, Self

from pydantic import Field, StringConstraints, model_validator

from tokentape.app.settings.proxy import ProxySettings
from tokentape.app.settings.store import Settings
from tokentape.app.settings.worker import WorkerSettings

# What a header can carry as one word.
_Key = Annotated[str, StringConstraints(pattern=r"^[!-~]+$")]


class KeySettings(Settings):
    api_key: _Key | None = Field(
        default=None, description="The key that admits agents to the model routes.", repr=False
    )
    admin_key: _Key | None = Field(
        default=None, description="The key for REST, the viewer and the metrics.", repr=False
    )
    upstream_key: _Key | None = Field(
        default=None, description="The key sent upstream, in place of the agent's.", repr=False
    )
    insecure: bool = Field(
        default=False, description="Listen beyond loopback, and under any name, without keys."
    )


class ServerSettings(KeySettings, WorkerSettings, ProxySettings):
    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    port: int = Field(default=8400, ge=0, le=65535, description="The port. 0 takes a free one.")
    workers: int = Field(default=1, ge=1, description="How many proxy processes share the port.")
    no_worker: bool = Field(
        default=False, description="Build no records in the background, only when they are read."
    )
    drain_seconds: int = Field(
        default=30, ge=0, description="How long running calls may go on after SIGTERM."
    )

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.admin_key and self.admin_key == self.api_key:
            raise ValueError("--admin-key must differ from --api-key, or agents could set rewards")
        if not (self.insecure or _is_loopback(self.host) or (self.api_key and self.admin_key)):
            raise ValueError(
                f"on {self.host} other machines could use the engine and read or change all data. "
                "Set --api-key and --admin-key, or pass --insecure"
            )
        return self


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
