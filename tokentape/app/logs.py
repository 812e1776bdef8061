"""Logging for Tokentape's own processes. An application that embeds it keeps its own."""

import logging


def configure(level: int = logging.INFO) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("tokentape").setLevel(level)
