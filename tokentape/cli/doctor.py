"""`tokentape doctor`."""

import logging
from typing import Literal

from pydantic import Field, field_validator

from tokentape.app.settings.worker import BuildSettings
from tokentape.cli.output import CommandError, counted, out
from tokentape.model.names import printable, upstream_name

_STYLES = {"ok": "green", "warning": "yellow", "FAILED": "red"}


class DoctorOptions(BuildSettings):
    upstream: list[str] = Field(
        description="An engine's address, with or without /v1. May be repeated.", repr=False
    )
    upstream_key: str | None = Field(default=None, description="The engine's key.", repr=False)
    engine: Literal["auto", "vllm", "sglang", "generic"] = Field(
        default="auto", description="What the upstreams are. By default they are asked."
    )
    model: str | None = Field(default=None, description="By default, the engine's first.")

    @field_validator("upstream")
    @classmethod
    def _check_upstreams(cls, urls: list[str]) -> list[str]:
        for url in urls:
            upstream_name(url)
        return urls


def doctor(settings: DoctorOptions) -> None:
    """Test an engine for ids, logprobs, token-in and template parity. Nothing is stored."""
    from tokentape.app.doctor import Verdict, examine  # Other commands need no server.

    logging.getLogger("tokentape").setLevel(logging.ERROR)  # The findings say the same.
    values = {name: value for name, value in settings if name != "model"}
    failures = 0
    for url in settings.upstream:
        out.print(upstream_name(url), style="bold")
        for finding in examine(values | {"upstream": [url]}, settings.model):
            failures += finding.verdict is Verdict.FAILED
            out.print(f"{finding.verdict:8}", style=_STYLES[finding.verdict], end="")
            out.print(printable(f"{finding.check}: {finding.detail}"))
            if finding.fix:
                out.print(printable(f"{'':8}Fix: {finding.fix}"))
    if failures:
        raise CommandError(f"{counted(failures, 'check')} failed.")


COMMANDS = {"doctor": doctor}
