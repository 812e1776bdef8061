"""Puts this version on file: python -m tests.versions.make [stores]

Run it for each release, and with `stores` after raising the schema's revision or the journal's
version. It never replaces a file, since a file stands for the code that wrote it.
"""

import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

from tests.support.postgres import Postgres
from tests.versions import digests, stores, surface
from tests.versions.traffic import toy_engine
from tokentape.capture_store import schema
from tokentape.capture_store.ingest import journal

RELEASES = Path(__file__).parent / "releases"
FORMAT = f"schema{schema.REVISION}-journal{journal.frame(b'')[3]}"
DECLARED = {"commands": surface.commands, "library": surface.library, "reasons": surface.reasons}
OBSERVED = {"server": surface.server, "digests": digests.stored}

_TEN_YEARS = 10 * 365 * 86_400 * 10**9


def observe(part, start, folder):
    with toy_engine(folder) as engine:
        return set(OBSERVED[part](start, engine, folder))


def _write_stores(release, scratch):
    # A call continues only an earlier one, so no reader's clock may be behind these.
    back_then = patch("time.time_ns", lambda now=time.time_ns: now() - _TEN_YEARS)
    by_our_clock = patch("tokentape.capture_store.database._POSTGRES_TIME", "0")
    with toy_engine(scratch) as engine, Postgres() as postgres, back_then, by_our_clock:
        for kind, server in (("sqlite", None), ("postgresql", postgres)):
            if not (path := release / f"{FORMAT}-{kind}.tar.gz").exists():
                stores.write(path, engine, scratch / kind, server)
                print(f"Wrote {path.name}.")


def _write_lines(release, scratch):
    for part in DECLARED | OBSERVED:
        if not (path := release / f"{part}.txt").exists():
            with stores.servers() as start:
                lines = (
                    DECLARED[part]() if part in DECLARED else observe(part, start, scratch / part)
                )
                path.write_text("".join(f"{line}\n" for line in sorted(set(lines))), "utf-8")
            print(f"Wrote {path.name}.")


def main():
    release = RELEASES / version("tokentape")
    release.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        _write_stores(release, Path(scratch))
        if sys.argv[1:] != ["stores"]:
            _write_lines(release, Path(scratch))


if __name__ == "__main__":
    main()
