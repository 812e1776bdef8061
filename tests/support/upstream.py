"""An upstream on a real socket, whose every write a test controls.

Like a real engine, it gives only the evidence that a request asks for: a completion or chunk that
a test hands over as a dict loses the rest on its way out. Bytes go out as they are.
"""

import json
import select
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# Each with the switch that SGLang's Chat has for it.
_ID_FIELDS = {
    "prompt_token_ids": "return_input_ids_in_sglext",
    "token_ids": "return_output_ids_in_sglext",
}


@dataclass
class Seen:
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def as_asked(document, request, owner):
    """Return what is left of a completion or chunk, or None if it would not have been sent."""
    if not isinstance(document, dict) or not isinstance(document.get("choices"), list):
        return document
    unasked = dict.fromkeys(_unasked(request, owner))

    def blanked(part):
        return {key: unasked.get(key, value) for key, value in part.items()}

    kept = blanked(document) | {"choices": list(map(blanked, document["choices"]))}
    if "usage" in unasked and "usage" in kept:
        del kept["usage"]
        return kept if kept["choices"] else None
    return kept


def _unasked(request, owner):
    is_chat = "prompt" not in request
    for field, in_sglang in _ID_FIELDS.items():
        if not request.get(in_sglang if is_chat and owner == "sglang" else "return_token_ids"):
            yield field
    if is_chat:
        if not request.get("logprobs") or (
            owner == "vllm" and request.get("top_logprobs", 0) is None
        ):
            yield "logprobs"
    elif request.get("logprobs") is None:
        yield "logprobs"
    if request.get("stream") and not (request.get("stream_options") or {}).get("include_usage"):
        yield "usage"


class Reply(BaseHTTPRequestHandler):
    """What a test's `answer(seen, reply)` writes to."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def send(self, body, status=200, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(self._as_asked(body)).encode()
        length = {"content-length": str(len(data))}
        self._head(status, {"content-type": "application/json"} | length | (headers or {}))
        self.wfile.write(data)

    def begin(self, status=200, headers=None):
        stream = {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
        self._head(status, stream | (headers or {}))

    def write(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def event(self, chunk):
        if isinstance(chunk, bytes):
            self.write(b"data: %b\n\n" % chunk)
        elif (chunk := self._as_asked(chunk)) is not None:
            self.event(json.dumps(chunk).encode())

    def end(self):
        self.write(b"")

    def stream(self, chunks):
        self.begin()
        for chunk in [*chunks, b"[DONE]"]:
            self.event(chunk)
        self.end()

    def replay(self, recording, pieces=None):
        framing = ("content-length", "transfer-encoding")
        self.begin(
            recording.status,
            {k: v for k, v in recording.headers.items() if k.lower() not in framing},
        )
        for piece in pieces or [recording.body]:
            self.write(piece)
        self.end()

    def hang_up(self):
        self.close_connection = True

    def sees_hang_up(self, patience=20):
        self.close_connection = True
        return bool(select.select([self.connection], [], [], patience)[0]) and not self.rfile.peek(
            1
        )

    def _as_asked(self, document):
        if self._request is None:
            self._request = {}
            with suppress(ValueError, TypeError, RecursionError):
                self._request = dict(self._seen.json)
        return as_asked(document, self._request, self.server.upstream.owner)

    def _head(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _serve(self):
        upstream = self.server.upstream
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        seen = Seen(self.command, self.path, {k.lower(): v for k, v in self.headers.items()}, body)
        self._seen, self._request = seen, None
        if self.path == "/v1/models":
            self._list_models(upstream)
        elif self.path == "/health":
            self.send(b"", upstream.health)
        elif self.path == "/model_info":
            self.send({"tokenizer_path": upstream.base_model})
        elif self.path in upstream.routes:
            self.send(upstream.routes[self.path])
        elif self.path == "/version" and upstream.lists_models:
            self.send({})
        elif self.path in ("/version", "/get_model_info"):
            self.send(b"", 404)
        elif self.path == "/get_server_info":
            self.send(upstream.server_info)
        else:
            upstream.seen.append(seen)
            upstream.answer(seen, self)

    def _list_models(self, upstream):
        upstream.models_asked += 1
        upstream.models_ready.wait()
        if upstream.models_status != 200:
            self.send({"error": {"message": "No list of models."}}, upstream.models_status)
            return
        card = {"id": upstream.model, "object": "model", "owned_by": upstream.owner}
        card["max_model_len"] = upstream.context_length
        cards = [card | {"root": upstream.base_model}, *(card | a for a in upstream.adapters)]
        self.send({"object": "list", "data": cards if upstream.model else []})

    do_GET = do_POST = do_DELETE = _serve  # noqa: N815

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    """`serve_forever` would have to poll, to learn when to stop."""

    request_queue_size = 1024

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.accepting = threading.Thread(target=self._accept, daemon=True)
        self._is_stopping = False

    def stop(self):
        self._is_stopping = True
        with socket.create_connection(self.server_address):
            self.accepting.join()
        self.server_close()

    def _accept(self):
        while not self._is_stopping:
            self.handle_request()


class Upstream:
    """Its /v1/models can fail in three ways.

    It is an error with another `models_status`, empty if `model` is None, and slow for as long as
    the event `models_ready` is cleared.
    """

    def __init__(self, owner="vllm", answer=None, port=0, base_model=None, model="policy"):
        self.owner, self.answer, self.base_model = owner, answer, base_model
        self.model, self.health, self.seen = model, 200, []
        self.context_length = None
        self.adapters, self.server_info, self.routes = [], {}, {}
        self.models_status, self.models_asked, self.models_ready = 200, 0, threading.Event()
        self.models_ready.set()
        self._server = _Server(("127.0.0.1", port), Reply)
        self._server.upstream = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    @property
    def lists_models(self):
        return self.model and self.models_status == 200 and self.models_ready.is_set()

    def __enter__(self):
        self._server.accepting.start()
        return self

    def __exit__(self, *_):
        self.models_ready.set()
        self._server.stop()
