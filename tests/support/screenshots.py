"""Agents that show a new picture on each turn: in a tool's result if one was called."""

import openai

from tests.support.lab import WEATHER
from tests.support.messages import WEATHER_TOOL, client_of, text, tool_result, turn
from tests.support.pictures import encoded, image_part
from tests.support.toy import user

SETTINGS = {"temperature": 1}


def _url(picture):
    return image_part(picture)["image_url"]["url"]


def chat(tape, name, model, pictures, words, tools=False, **more):
    client, messages, calls = openai.OpenAI(base_url=f"{tape.url}/t/{name}/v1", api_key="k"), [], []
    request = {"model": model, "max_tokens": 40, "extra_body": more} | SETTINGS
    request |= {"tools": [WEATHER]} if tools else {}
    for picture, said in zip(pictures, words, strict=True):
        content = [image_part(picture), text(said)]
        results = [{"role": "tool", "tool_call_id": c.id, "content": content} for c in calls]
        messages += results or [user(content)]
        reply = client.chat.completions.create(messages=messages, **request).choices[0].message
        messages.append(reply.model_dump(exclude_none=True))
        calls = reply.tool_calls or []


def messages(tape, name, model, pictures, words, tools=False, **more):
    client, turns, calls = client_of(tape), [], []
    request = {"model": model, "max_tokens": 40, "extra_body": more | SETTINGS}
    request |= {"extra_headers": {"x-trajectory-id": name}}
    request |= {"tools": [WEATHER_TOOL]} if tools else {}
    for picture, said in zip(pictures, words, strict=True):
        source = {"type": "base64", "media_type": "image/png", "data": encoded(picture)}
        content = [{"type": "image", "source": source}, text(said)]
        turns.append(turn("user", *([tool_result(call.id, content) for call in calls] or content)))
        with client.messages.stream(messages=turns, **request) as events:
            blocks = events.get_final_message().content
        turns.append(turn("assistant", *blocks))
        calls = [block for block in blocks if block.type == "tool_use"]


def responses(tape, name, model, pictures, words, tools=False, **more):
    client, items, calls = openai.OpenAI(base_url=f"{tape.url}/t/{name}/v1", api_key="k"), [], []
    request = {"model": model, "max_output_tokens": 40, "extra_body": more} | SETTINGS
    request |= {"tools": [{"type": "function"} | WEATHER["function"]]} if tools else {}
    for picture, said in zip(pictures, words, strict=True):
        content = [{"type": "input_image", "image_url": _url(picture)}]
        content.append({"type": "input_text", "text": said})
        results = [
            {"type": "function_call_output", "call_id": c.call_id, "output": content} for c in calls
        ]
        items += results or [user(content)]
        output = client.responses.create(input=items, **request).output
        items += [item.model_dump(exclude_none=True) for item in output]
        calls = [item for item in output if item.type == "function_call"]


AGENTS = {"chat": chat, "messages": messages, "responses": responses}
