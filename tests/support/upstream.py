"""An upstream on a real socket, whose every write a test controls."""

import json
import select
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Seen:
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Reply(BaseHTTPRequestHandler):
    """What a test's `answer(seen, reply)` writes to."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def send(self, body, status=200, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        length = {"content-length": str(len(data))}
        self._head(status, {"content-type": "application/json"} | length | (headers or {}))
        self.wfile.write(data)

    def begin(self, status=200, headers=None):
        stream = {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
        self._head(status, stream | (headers or {}))

    def write(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def event(self, chunk):
        self.write(
            b"data: %b\n\n" % (chunk if isinstance(chunk, bytes) else json.dumps(chunk).encode())
        )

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

    def _head(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _serve(self):
        upstream = self.server.upstream
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        seen = Seen(self.command, self.path, {k.lower(): v for k, v in self.headers.items()}, body)
        if self.path == "/v1/models":
            card = {"id": upstream.model, "object": "model", "owned_by": upstream.owner}
            card["max_model_len"] = upstream.context_length
            cards = [card | {"root": upstream.base_model}, *(card | a for a in upstream.adapters)]
            self.send({"object": "list", "data": cards})
        elif self.path == "/health":
            self.send(b"", upstream.health)
        elif self.path == "/model_info":
            self.send({"tokenizer_path": upstream.base_model})
        else:
            upstream.seen.append(seen)
            upstream.answer(seen, self)

    do_GET = do_POST = do_DELETE = _serve  # noqa: N815

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


class Upstream:
    def __init__(self, owner="vllm", answer=None, port=0, base_model=None, model="policy"):
        self.owner, self.answer, self.base_model = owner, answer, base_model
        self.model, self.health, self.seen = model, 200, []
        self.context_length = None
        self.adapters = []
        self._server = _Server(("127.0.0.1", port), Reply)
        self._server.upstream = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
