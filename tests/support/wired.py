"""Exchanges in each protocol's wire shape, with the ids of the toy template."""

import itertools

from tests.support.draws import A, B
from tokentape.engines.base import Engine
from tokentape.engines.exchanges import Outcome, chat_form, read_exchange
from tokentape.model import jsonio
from tokentape.protocols.registry import WIRES

_clock = itertools.count(1_000_000, 10)


def exchange(protocol, request, response):
    (wire,) = (wire for wire in WIRES if wire.protocol == protocol)
    request, now = {"model": "policy"} | request, next(_clock)
    outcome = Outcome.of_body(200, jsonio.dumps(response))
    fields = {"trajectory_id": "t", "started_at": now, "ended_at": now + 5}
    fields["chat_body"] = chat_form(wire, request)
    return read_exchange(wire.protocol, jsonio.dumps(request), request, outcome, Engine(), **fields)


def turns(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def chat(messages, *choices, prompt, logprob=-0.5, **request):
    """Each choice is its message, or only its text, and its ids."""
    made = [
        {
            "index": index,
            "message": {"role": "assistant"} | (m if isinstance(m, dict) else {"content": m}),
            "token_ids": ids,
            "logprobs": {"content": [{"logprob": logprob} for _ in ids or ()]},
            "finish_reason": "stop",
        }
        for index, (m, ids) in enumerate(choices)
    ]
    request |= {"messages": messages, "n": len(choices)}
    return exchange("chat", request, {"choices": made, "prompt_token_ids": prompt})


def messages(sent, content, prompt, ids, **request):
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    response = {"role": "assistant", "content": blocks, "stop_reason": "end_turn"}
    evidence = {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": [-0.5] * len(ids)}
    return exchange("messages", request | {"messages": sent}, response | evidence)


def said(text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": "msg_1", "role": "assistant", "content": content}


def responses(sent, output, *generations, id="resp", **request):
    """Each generation is its prompt, its ids and its output indices."""
    entries = [
        {
            "prompt_token_ids": prompt,
            "output_tokens": [{"token_id": token, "logprob": -0.5} for token in ids],
            "output_indices": indices,
        }
        for prompt, ids, indices in generations
    ]
    response = {"id": id, "status": "completed", "output": output}
    return exchange(
        "responses", request | {"input": sent}, response | {"token_generations": entries or None}
    )


def completions(prompt, *choices, **request):
    made = [{"index": n, "finish_reason": "length"} | choice for n, choice in enumerate(choices)]
    return exchange("completions", request | {"prompt": prompt}, {"choices": made})


def a_and_b(protocol):
    """The user asks "q" and gets "xy", then asks "r" and gets "z"."""
    first, second = turns("q"), turns("q", "xy", "r")
    if protocol == "chat":
        return [chat(first, ("xy", A[1]), prompt=A[0]), chat(second, ("z", B[1]), prompt=B[0])]
    if protocol == "messages":
        return [messages(first, "xy", *A), messages(second, "z", *B)]
    return [responses("q", [said("xy")], (*A, [0])), responses(second, [said("z")], (*B, [0]))]
