"""An engine in vLLM's wire shape that renders the toy template, or takes the ids it is sent."""

import copy
import json

import jinja2

from tests.support import toy
from tests.support.toy_tokenizer import TEMPLATE, backend
from tests.support.upstream import Upstream

_TEMPLATE = jinja2.Template(TEMPLATE)


def ids_of(*pieces):
    return [n for piece in pieces for n in backend().encode(piece).ids]


def text_of(ids):
    return backend().decode(ids, skip_special_tokens=False)


def rendered(messages):
    messages = copy.deepcopy(messages)
    for message in messages:
        message["content"] = message.get("content") or ""
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = _parsed(call["function"]["arguments"])
    return _TEMPLATE.render(messages=messages, add_generation_prompt=True)


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return {}


def sent_ids(request):
    return request.get("kv_transfer_params", {}).get("prompt_token_ids")


class ToyEngine(Upstream):
    """A request says what is sampled: `say` has the `pieces`, the parsed `message` and `choice`."""

    def __init__(self, tokenizer):
        super().__init__(answer=self._answer)
        self.settings = {
            "upstream": self.url,
            "tokenizer": [str(tokenizer)],
            "preserve_history": True,
        }
        self.takes_ids = lambda request: True
        self.refuses_ids = lambda request: False
        self.opening = ""

    @property
    def calls(self):
        """The requests that were no probes."""
        return [seen.json for seen in self.seen if "say" in seen.json]

    def render(self, request):
        return self.encode(rendered(request["messages"]) + self.opening)

    def encode(self, text):
        return ids_of(text)

    def _answer(self, seen, reply):
        request = seen.json
        if sent_ids(request) and self.refuses_ids(request):
            reply.send({"error": {"message": "The prompt is too long."}}, 400)
            return
        say = request.get("say", {"pieces": ["x"], "message": {"content": "x"}})
        prompt = self.takes_ids(request) and sent_ids(request)
        prompt = prompt or self.render(request)
        ids = [n for piece in say["pieces"] for n in self.encode(piece)]
        whole = toy.completion(request | {"messages": []}, say["message"])
        scores = {"content": [{"token": "", "logprob": -0.5}] * len(ids)}
        whole["choices"][0] |= {"token_ids": ids, "logprobs": scores} | say.get("choice", {})
        whole["prompt_token_ids"] = prompt
        whole["usage"] = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
        reply.stream(toy.chunks(whole)) if request.get("stream") else reply.send(whole)
