"""Building Messages requests, and judging replies by the official SDK."""

import json

import anthropic
import httpx2
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.support.lab import WEATHER

_EVENT = TypeAdapter(RawMessageStreamEvent)

WEATHER_TOOL = {key: WEATHER["function"][key] for key in ("name", "description")}
WEATHER_TOOL["input_schema"] = WEATHER["function"]["parameters"]


def request(*messages, **fields):
    return {"model": "policy", "max_tokens": 200, "messages": list(messages)} | fields


def turn(role, *blocks):
    return {"role": role, "content": [text(b) if isinstance(b, str) else b for b in blocks]}


def text(words):
    return {"type": "text", "text": words}


def thinking(words):
    return {"type": "thinking", "thinking": words, "signature": "tokentape"}


def tool_use(call_id, name="look", **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def tool_result(call_id, content):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content}


def checked_message(body):
    assert_declared(Message.model_validate_json(json.dumps(body), strict=True))
    return body


def assert_declared(value):
    """The SDK's types let unknown fields through, which would hide a misspelt one."""
    if isinstance(value, anthropic.BaseModel):
        assert not value.model_extra
        value = list(vars(value).values())
    for item in value if isinstance(value, list) else ():
        assert_declared(item)


def checked_events(stream):
    """Return a stream's events but the pings, having checked their types and their order."""
    *framed, rest = stream.split(b"\n\n")
    assert rest == b""
    events = []
    for raw in framed:
        name, data = raw.split(b"\n")
        event = json.loads(data.removeprefix(b"data: "))
        assert name == b"event: " + event["type"].encode()
        if event["type"] == "error":
            assert_declared(ErrorResponse.model_validate(event, strict=True))
        elif event == {"type": "ping"}:
            continue
        else:
            assert_declared(_EVENT.validate_python(event, strict=True))
        events.append(event)
    _assert_in_order(events)
    return events


def _assert_in_order(events):
    expected, index = {"message_start"}, -1
    between_blocks = {"content_block_start", "message_delta"}
    within_block = {"content_block_delta", "content_block_stop"}
    for event in events:
        assert expected
        assert event["type"] in expected | {"error"}
        index += event["type"] == "content_block_start"
        assert event.get("index", index) == index
        expected = {
            "message_start": between_blocks,
            "content_block_start": within_block,
            "content_block_delta": within_block,
            "content_block_stop": between_blocks,
            "message_delta": {"message_stop"},
        }.get(event["type"])
    assert not expected, "the stream has no end"


def read_by_sdk(stream):
    """Return the message that the SDK's stream helper makes of some bytes."""
    reply = httpx2.Response(200, content=stream, headers={"content-type": "text/event-stream"})
    http = httpx2.Client(transport=httpx2.MockTransport(lambda _: reply), trust_env=False)
    client = anthropic.Anthropic(base_url="http://127.0.0.1", api_key="k", http_client=http)
    with client.messages.stream(**request()) as events:
        return without_nulls(events.get_final_message().to_dict())


def without_nulls(message):
    """Drop the fields that only the SDK spells out."""

    def stated(fields):
        return {key: value for key, value in fields.items() if value is not None}

    blocks = [stated(block) for block in message["content"]]
    return stated(message) | {"content": blocks, "usage": stated(message["usage"])}


def client_of(tape, **options):
    return anthropic.Anthropic(base_url=tape.url, api_key="k", max_retries=0, **options)
