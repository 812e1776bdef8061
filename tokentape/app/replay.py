"""Stands in for the engine in the demo, answering with recorded bytes."""

import gzip
from importlib.resources import files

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
    def __init__(self, recording: JsonObject) -> None:
        self._models = recording["models"]
        self._calls = [call for rollout in recording["rollouts"] for call in rollout["calls"]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        await self._answer(request.url.path, await request.body())(scope, receive, send)

    def _answer(self, path: str, body: bytes) -> Response:
        if path == "/v1/models":
            return JSONResponse(self._models)
        asked = jsonio.load_object(body) or {}
        for call in self._calls:
            if call["request"].items() <= asked.items():
                return Response(call["response"], media_type=call["content_type"])
        message = "The demo replays a recording, and this request is not in it."
        return JSONResponse({"error": {"message": message, "type": "not_found"}}, 404)
