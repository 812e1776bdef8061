"""Writes the fixture of today's format: python -m tests.versions.make

Run it after raising the schema's revision or the journal's version. Once a format is released, its
fixture is never written again.
"""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path

from tests.support import recordings
from tests.support.servers import in_thread
from tests.support.upstream import Upstream
from tokentape.capture_store import journal, schema

FOLDER = Path(__file__).parent
CURRENT = FOLDER / f"schema{schema.REVISION}-journal{journal.frame(b'')[3]}.tar.gz"

_IN_SQL = {
    "tools": ["qwen3_chat_tool_turn1", "qwen3_chat_tool_turn2_stream"],
    "choices": ["qwen3_chat_tool_n2_stream"],
    "failed": ["qwen3_chat_error_engine_stream"],
}
_IN_THE_JOURNAL = {"tools": ["qwen3_chat_tool_turn3"], "emoji": ["qwen3_chat_emoji_stream"]}


def contents(tape):
    """All that the REST API says of a store, but for what draining and building set anew."""
    found = {}
    for trajectory in tape.trajectories():
        name = trajectory["id"]
        kept = ("run", "group", "reward", "metrics", "metadata", "finished", "created_at")
        found[name] = {key: trajectory[key] for key in kept} | {"exchanges": tape.exchanges(name)}
        if name not in _IN_THE_JOURNAL:
            found[name]["records"] = tape.records(name)
    return found


def play(tape, upstream, cases):
    for trajectory, names in cases.items():
        for recording in (recordings.load(f"vllm/{name}") for name in names):
            upstream.answer = lambda _, reply, recording=recording: reply.replay(recording)
            tape.post(f"/r/run/g/task/t/{trajectory}{recording.path}", json=recording.request)


def main():
    with tempfile.TemporaryDirectory() as scratch, Upstream() as upstream:
        data, copy, broken = (Path(scratch, name) for name in ("data", "copy", "broken"))
        with in_thread(upstream=upstream.url, data_dir=data) as tape:
            play(tape, upstream, _IN_SQL)
            tape.label("choices", reward=0.5, finished=True, metrics={"n": 2}, metadata={"a": "é"})
            tape.api("/records")
        broken.write_text("With this for a database, calls stay in the journal.")
        with in_thread(upstream=upstream.url, data_dir=data, db=f"sqlite:///{broken}") as tape:
            play(tape, upstream, _IN_THE_JOURNAL)
        shutil.copytree(data, copy)
        with in_thread(upstream=upstream.url, data_dir=copy) as tape:
            (data / "expected.json").write_text(json.dumps(contents(tape)))
        with tarfile.open(CURRENT, "w:gz") as archive:
            for pattern in ("expected.json", "tokentape.db", "journal/*.journal"):
                for path in data.glob(pattern):
                    archive.add(path, path.relative_to(data))
    print(f"Wrote {CURRENT.name}.")


if __name__ == "__main__":
    main()
