"""Logging for Tokentape's own processes. An application that embeds it keeps its own."""

import hashlib
import json
import logging
import os
from pathlib import Path

from tokentape.app.settings import ENV_PREFIX
from tokentape.model import clock
from tokentape.model.names import printable

_FORMAT_VARIABLE = f"{ENV_PREFIX}LOG_FORMAT"
"""How child processes learn the format."""


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        # Users' text must not be able to forge a line or steer a terminal.
        return f"{self.formatTime(record)} {record.levelname} {printable(record.message)}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": clock.to_iso(int(record.created * clock.SECOND)),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure(level: int = logging.INFO) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if os.environ.get(_FORMAT_VARIABLE) == "json" else _Text())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("tokentape").setLevel(level)
    # Otherwise transformers says on import that it found no PyTorch, which nothing here needs.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def say_once(folder: Path, *loggers: logging.Logger) -> None:
    """Of the processes that share `folder`, only the first logs each message of these loggers."""

    def is_new(record: logging.LogRecord) -> bool:
        digest = hashlib.sha256(printable(record.getMessage()).encode()).hexdigest()
        try:
            (folder / f"said-{digest}").touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    for logger in loggers:
        logger.addFilter(is_new)


def use_format(name: str) -> None:
    os.environ[_FORMAT_VARIABLE] = name
    configure()
