"""A toy model in vLLM's wire shape, for tests that need conversations no recording holds.

A byte is a token. A turn is its role's id, its text and 2, and 3 opens the model's turn.
"""

import json
import uuid

_ROLES = {"system": 4, "user": 1, "tool": 5, "assistant": 3}


def _ids(message, *, with_reasoning=False):
    text = (message.get("reasoning") or "") * with_reasoning + (message.get("content") or "")
    calls = message.get("tool_calls") or []
    text += "".join(json.dumps(call["function"], sort_keys=True) for call in calls)
    return [byte + 10 for byte in text.encode("utf-8", "surrogatepass")] + [2]


def prompt_ids(messages):
    return [n for message in messages for n in (_ROLES[message["role"]], *_ids(message))] + [3]


def completion(request, message, finish_reason="stop", ids=None):
    """`ids` are those of the prompt and the reply, under another tokenizer."""
    prompt, ids = ids or (prompt_ids(request["messages"]), _ids(message, with_reasoning=True))
    entries = [{"token": "", "logprob": -n / 100} for n in ids]
    choice = {"index": 0, "message": {"role": "assistant"} | message, "token_ids": ids}
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": 1,
        "model": request.get("model"),
        "choices": [choice | {"logprobs": {"content": entries}, "finish_reason": finish_reason}],
        "prompt_token_ids": prompt,
        "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(ids)},
    }


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def chunks(whole):
    """The same completion as a stream: role, the reply, finish, usage."""
    (choice,) = whole["choices"]
    envelope = {"id": whole["id"], "object": "chat.completion.chunk", "model": whole["model"]}
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": n} for n, call in enumerate(delta["tool_calls"])]
    evidence = {key: choice[key] for key in ("token_ids", "logprobs")}
    opening = {"choices": [{"index": 0, "delta": {"role": "assistant"}}]}
    parts = [
        opening | {"prompt_token_ids": whole["prompt_token_ids"]},
        {"choices": [{"index": 0, "delta": delta} | evidence]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
        {"choices": [], "usage": whole["usage"]},
    ]
    return [envelope | part for part in parts]


def answering(decide=lambda request: {"content": "OK."}):
    """Return an upstream's `answer` that replies with the message that `decide` gives."""

    def answer(seen, reply):
        whole = completion(seen.json, decide(seen.json))
        reply.stream(chunks(whole)) if seen.json.get("stream") else reply.send(whole)

    return answer


def user(text):
    return {"role": "user", "content": text}


def tool_call(call_id, arguments="{}", name="look"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
