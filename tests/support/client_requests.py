"""Replaying the requests that were recorded from real clients."""

import json
from pathlib import Path

from tests.support.responses import checked_events

FOLDER = Path(__file__).parent.parent / "client_requests"


def sent_by(client, number):
    (path,) = FOLDER.glob(f"{client}-*/{number:02}.json")
    return json.loads(path.read_text())


def send(tape, request):
    """Send a request without the trajectory that its URL named."""
    headers = {k: v for k, v in request["headers"].items() if k not in ("host", "content-length")}
    path = request["path"].removeprefix("/t/run-1")
    return tape.request(request["method"], path, headers=headers, json=request["body"])


def served(tape, request):
    """Return the id of the response to a Responses or Chat request."""
    answer = send(tape, request)
    assert answer.status_code == 200, answer.text
    if "responses" not in request["path"]:
        return tape.exchanges(answer)[-1]["response_id"]
    is_stream = request["body"].get("stream")
    response = checked_events(answer.content)[-1]["response"] if is_stream else answer.json()
    assert response["status"] == "completed"
    return response["id"]
