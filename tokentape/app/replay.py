"""Stands in for the engine in the demo, answering with recorded bytes."""

import gzip
from importlib.resources import files
from pathlib import Path

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject


def load_recording() -> JsonObject:
    """Return the traffic that `lab/record_demo.py` took down."""
    packed = files("tokentape.app").joinpath("demo_recording.json.gz").read_bytes()
    return jsonio.as_object(jsonio.loads(gzip.decompress(packed)))


class Replay:
    def __init__(self, recording: JsonObject, tokenizer_folder: Path) -> None:
        """The model's tokenizer is written to the folder, which the list of models then names."""
        tokenizer_folder.mkdir(parents=True, exist_ok=True)
        for name, text in recording["tokenizer"].items():
            (tokenizer_folder / name).write_text(text, "utf-8")
        card = recording["model"] | {"root": str(tokenizer_folder.absolute())}
        self._pages = {
            "/v1/models": {"object": "list", "data": [card]},
            "/version": {"version": recording["version"]},
        }
        # A request with prompt ids also has every field of the same one without them.
        self._calls = sorted(recording["calls"], key=lambda call: -len(call["request"]))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        await self._answer(request.url.path, await request.body())(scope, receive, send)

    def _answer(self, path: str, body: bytes) -> Response:
        if path in self._pages:
            return JSONResponse(self._pages[path])
        asked = jsonio.load_object(body) or {}
        for call in self._calls:
            if call["request"].items() <= asked.items():
                return Response(call["response"], media_type="application/json")
        message = "The demo replays a recording, and this request is not in it."
        return JSONResponse({"error": {"message": message, "type": "not_found"}}, 404)
