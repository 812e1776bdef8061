"""Responses items, and a judge of Responses streams that uses only the official SDK."""

import json

from openai import omit
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.lab import WEATHER

WEATHER_TOOL = {"type": "function"} | WEATHER["function"]
PATCH_TOOL = {"type": "custom", "name": "patch", "description": "Edit a file."}

_EVENT = TypeAdapter(ResponseStreamEvent)


def checked_events(stream):
    """Return a stream's events, once the SDK's types and its stream helper have accepted each."""
    state = ResponseStreamState(input_tools=omit, text_format=omit)
    events = []
    for frame in stream.removesuffix(b"\n\n").split(b"\n\n"):
        name, data = frame.split(b"\n")
        event = json.loads(data.removeprefix(b"data: "))
        assert name == f"event: {event['type']}".encode()
        assert event["sequence_number"] == len(events)
        state.handle_event(_EVENT.validate_python(event, strict=True))
        events.append(event)
    return events


def call(call_id, arguments="{}", name="look"):
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}


def result(call_id, output="21 C"):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def results_for(output):
    return [result(item["call_id"]) for item in output if "call_id" in item]


def thought(text):
    content = [{"type": "reasoning_text", "text": text}]
    return {"type": "reasoning", "summary": [], "content": content}


def said(text):
    content = [{"type": "output_text", "text": text}]
    return {"type": "message", "role": "assistant", "content": content}
