"""Agents that show a new picture on each turn: in a tool's result if one was called.

A forward pass then checks what was recorded of them.
"""

import json

import anthropic
import httpx
import numpy as np
import openai

from tests.support.lab import WEATHER, forward_pass
from tests.support.messages import WEATHER_TOOL, text, tool_result, turn
from tests.support.pictures import encoded, image_part
from tests.support.replies import whole
from tests.support.toy import user


class Agent:
    streams = False

    def __init__(self, model, tools=False, limit=40, **more):
        self.model, self.tools, self.limit = model, tools, limit
        self.more = more | {"temperature": 1}
        self.history, self.calls = [], []

    def run(self, tape, name, pictures, words):
        for picture, said in zip(pictures, words, strict=True):
            self.show(f"{tape.url}/t/{name}", picture, said, self.streams)


class Chat(Agent):
    def show(self, url, picture, words, stream):
        content = [image_part(picture), text(words)]
        results = [{"role": "tool", "tool_call_id": c, "content": content} for c in self.calls]
        self.history += results or [user(content)]
        body = {"model": self.model, "messages": self.history, "max_tokens": self.limit}
        body |= self.more | {"stream": stream} | ({"tools": [WEATHER]} if self.tools else {})
        reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=600)
        self.history.append(message := whole(reply)["choices"][0]["message"])
        self.calls = [call["id"] for call in message.get("tool_calls") or ()]


class Messages(Agent):
    streams = True

    def show(self, url, picture, words, stream):
        source = {"type": "base64", "media_type": "image/png", "data": encoded(picture)}
        content = [{"type": "image", "source": source}, text(words)]
        self.history.append(
            turn("user", *([tool_result(c, content) for c in self.calls] or content))
        )
        client = anthropic.Anthropic(base_url=url, api_key="messages").messages
        request = {"model": self.model, "messages": self.history, "max_tokens": self.limit}
        request |= {"extra_body": self.more} | ({"tools": [WEATHER_TOOL]} if self.tools else {})
        if stream:
            with client.stream(**request) as events:
                blocks = events.get_final_message().content
        else:
            blocks = client.create(**request).content
        self.history.append(turn("assistant", *blocks))
        self.calls = [block.id for block in blocks if block.type == "tool_use"]


class Responses(Agent):
    def show(self, url, picture, words, stream):
        image = {"type": "input_image", "image_url": image_part(picture)["image_url"]["url"]}
        content = [image | {"detail": "auto"}, {"type": "input_text", "text": words}]
        results = [
            {"type": "function_call_output", "call_id": c, "output": content} for c in self.calls
        ]
        self.history += results or [user(content)]
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="responses").responses
        request = {"model": self.model, "input": self.history, "max_output_tokens": self.limit}
        request |= {"tools": [{"type": "function"} | WEATHER["function"]]} if self.tools else {}
        reply = client.create(**request, extra_body=self.more, stream=stream)
        output = (list(reply)[-1].response if stream else reply).output
        self.history += [item.model_dump(exclude_none=True) for item in output]
        self.calls = [item.call_id for item in output if item.type == "function_call"]


AGENTS = {"chat": Chat, "messages": Messages, "responses": Responses}


def assert_reproduced(model, rows, pictures=None):
    """The rows give each trained logprob, but not with two of their images swapped.

    `pictures` are for rows that do not hold their own.
    """
    given = [
        {
            "token_ids": row["token_ids"],
            "images": [*map(encoded, pictures or (i["image"]["bytes"] for i in row["images"]))],
            "processor": {} if pictures else json.loads(row["images"][0]["processor_kwargs"]),
        }
        for row in rows
    ]
    at = max(range(len(rows)), key=lambda at: len(rows[at]["images"]))
    first, second, *rest = given[at]["images"]
    given.append(given[at] | {"images": [second, first, *rest]})
    *exact, swapped = (
        np.abs(np.array(own, float) - np.array(row["logprobs"], float))[
            np.array(row["loss_mask"]) == 1
        ]
        for row, own in zip([*rows, rows[at]], forward_pass(model, given), strict=True)
    )
    errors = np.concatenate(exact)
    print(f"{len(rows)} records, {len(errors)} logprobs: at most {errors.max():.1e} off.")
    print(f"Swapped: {swapped.max():.1e}")
    assert errors.max() < 1e-3 < swapped.max()
