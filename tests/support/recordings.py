"""Traffic recorded from real vLLM and SGLang servers, read without any code under test."""

import json
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "recordings"


@dataclass
class Recording:
    name: str
    engine: str
    path: str
    request: object
    status: int
    headers: dict
    body: bytes

    @property
    def is_stream(self):
        return self.headers["content-type"].startswith("text/event-stream")

    @property
    def request_bytes(self):
        return (
            self.request if isinstance(self.request, str) else json.dumps(self.request)
        ).encode()

    @property
    def documents(self):
        """The body's JSON values: one, or one for each event."""
        return chunks_of(self.body) if self.is_stream else [json.loads(self.body)]


def chunks_of(stream):
    lines = (line[6:] for line in stream.split(b"\n") if line.startswith(b"data: "))
    return [json.loads(line) for line in lines if line != b"[DONE]"]


def coalesced(chunks):
    """Join chunks that differ only in their text, since engines batch tokens as timing has it."""
    joined = []
    for chunk in chunks:
        (choice,) = chunk.get("choices") or [{}]
        delta = choice.get("delta") or {}
        name = next((key for key in ("content", "reasoning_content") if delta.get(key)), None)
        text = delta.pop(name) if name else ""
        if name and joined and joined[-1][:2] == [chunk, name]:
            joined[-1][2] += text
        else:
            joined.append([chunk, name, text])
    return joined


def load(name):
    """Load a case such as `vllm/smol_chat_plain`."""
    engine, case = name.split("/")
    (path,) = FOLDER.glob(f"{engine}-*/{case}.json")
    data = json.loads(path.read_text())
    fields = (data[key] for key in ("path", "request", "status", "response_headers"))
    return Recording(name, engine, *fields, data["response_body"].encode())


def all_for(*paths):
    names = (f"{p.parent.name.split('-')[0]}/{p.stem}" for p in sorted(FOLDER.glob("*/*.json")))
    return [recording for recording in map(load, names) if recording.path in paths]
