"""`tokentape doctor`."""

import logging

from pydantic import Field

from tokentape.app.settings import BuildSettings, UpstreamSettings
from tokentape.cli.output import CommandError, out
from tokentape.model.names import counted, printable, upstream_name

_STYLES = {"ok": "green", "warning": "yellow", "FAILED": "red"}


class DoctorOptions(UpstreamSettings, BuildSettings):
    upstream_key: str | None = Field(default=None, description="The engine's key.", repr=False)
    model: str | None = Field(default=None, description="By default, the engine's first.")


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
