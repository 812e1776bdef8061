"""Fixed traffic. What a release made of it is on file, so add to it and change none of it."""

import json
from contextlib import contextmanager

from tests.support import toy_tokenizer
from tests.support.exports import command
from tests.support.pictures import image_part, png
from tests.support.toy import tool_call, user
from tests.support.toy_engine import ToyEngine, ids_of

ADMIN_KEY = "admin"
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]


def said(content=None, reasoning=None, *calls):
    fields = {"content": content, "reasoning_content": reasoning, "tool_calls": list(calls)}
    return {"role": "assistant"} | {name: value for name, value in fields.items() if value}


def result(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": "w"}


@contextmanager
def toy_engine(folder):
    """A `ToyEngine` that also has Completions, and an answer for every other route."""
    with ToyEngine(toy_tokenizer.save(folder / "tokenizer")) as engine:
        chat = engine.answer

        def answer(seen, reply):
            if seen.path == "/v1/chat/completions":
                chat(seen, reply)
            else:
                reply.send(_completion(seen.json) if "completions" in seen.path else {"tokens": []})

        engine.answer, engine.base_model = answer, "toy"
        engine.settings["admin_key"] = ADMIN_KEY
        yield engine


def _completion(request):
    prompt = request["prompt"]
    prompt = ids_of(prompt) if isinstance(prompt, str) else prompt
    scores = {"tokens": ["x", "y"], "token_logprobs": [-0.5, -0.25]}
    choice = {"index": 0, "text": "xy", "finish_reason": "length", "logprobs": scores}
    return {
        "id": "cmpl-1",
        "choices": [choice | {"prompt_token_ids": prompt, "token_ids": ids_of("xy")}],
        "usage": {"prompt_tokens": len(prompt), "completion_tokens": 2},
    }


class Session:
    """An agent, a trainer and the commands, all on one server."""

    def __init__(self, start, engine, data_dir, db=None, **settings):
        self.engine, self.data_dir = engine, data_dir
        self.tape = start(**engine.settings | {"data_dir": data_dir, "db": db} | settings)
        self.tape.headers["authorization"] = f"Bearer {ADMIN_KEY}"
        self._store = [f"--data-dir={data_dir}", *([f"--db={db}"] if db else [])]

    def call(self, path, headers=None, **body):
        headers = {"authorization": "Bearer agent"} | (headers or {})
        response = self.tape.post(path, json={"model": "policy"} | body, headers=headers)
        assert response.status_code == 200, response.text
        return response

    def chat(self, base, *messages, reply=None, choice=None, **fields):
        """Have the engine sample `reply`."""
        reply = reply or said("xy")
        pieces = (
            [f"<think>{reply['reasoning_content']}</think>"] if "reasoning_content" in reply else []
        )
        # Letter by letter, which is not how the tokenizer would spell "hello".
        text = reply.get("content", "")
        pieces += list(text) if text == "hello" else [text]
        pieces += ["".join(call["function"].values()) for call in reply.get("tool_calls", [])]
        say = {"pieces": [*pieces, "<e>"], "message": reply, "choice": choice or {}}
        return self.call(f"{base}/v1/chat/completions", messages=messages, say=say, **fields)

    def exchange(self, response):
        """The newest exchange of the trajectory that a call went to."""
        return self.tape.exchanges(response)[-1]

    def upload(self, *lines):
        response = self.tape.post("/api/v1/import", content="\n".join(map(json.dumps, lines)))
        assert response.status_code == 200, response.text
        return response

    def command(self, name, *arguments):
        tokenizer = [] if name == "prune" else ["--tokenizer", *self.engine.settings["tokenizer"]]
        return command(name, *arguments, *self._store, *tokenizer)

    def export(self, out, *options):
        """Return the folder that the run made, or None."""
        before = set(out.glob("*/manifest.json"))
        self.command("export", out, *options)
        return next((path.parent for path in set(out.glob("*/manifest.json")) - before), None)


THOUGHT = said("hello", "m")
CALL = said(None, "m", tool_call("call_1", '{"b":5.0,"a":"é"}'))
PRESERVED = [user("q"), THOUGHT, user("r"), said("z", "v")]
CHAT_FILE = {"model": "policy", "messages": [user("imported"), said("xy"), user("r"), said("z")]}
# No field is left at its default, so none can be lost unnoticed.
EVERY_FIELD = {
    "id": "ex_every_field",
    "trajectory_id": "every-field",
    "protocol": "messages",
    "model": "policy",
    "status": "complete",
    "http_status": 200,
    "error": "None at all.",
    "streamed": True,
    "response_id": "msg_1",
    "started_at": "2020-01-01T00:00:01Z",
    "first_byte_at": "2020-01-01T00:00:02Z",
    "ended_at": "2020-01-01T00:00:03Z",
    "grouped_by": "client",
    "grouping_tie": True,
    "parent_id": "ex_elsewhere",
    "thread": "sub-agent",
    "purpose": "title",
    "engine": "vllm",
    "base_model": "toy",
    "sampling": {"temperature": 0.5},
    "logprobs_mode": "raw",
    "notes": {"topic": "é"},
    "request": {"messages": [user("q")], "max_tokens": 9},
    "response": {"content": [{"type": "text", "text": "xy"}]},
    "chat_request": {"messages": [user("q")]},
    "translated": True,
    "overrides": {"logprobs": True},
    "generations": [
        {
            "index": 0,
            "prompt_token_ids": [1, 10, 3],
            "token_ids": [20, 2],
            "logprobs": [-0.5, -0.25],
            "prompt_logprobs": [None, -1.0, -2.0],
            "finish_reason": "stop",
            "stop_reason": 2,
            "stop_tokens": 1,
            "message": said("x"),
            "weight_versions": [{"version": "7", "start": 0, "end": 2}],
            "top_token_ids": [[20, 21], [2, 22]],
            "top_logprobs": [[-0.5, -1.5], [-0.25, -2.5]],
            "routed_experts": [[[0, 1]], [[1, 2]], [[2, 3]], [[3, 0]]],
        },
        {
            "index": 1,
            "prompt_index": 1,
            "message": said("y"),
            "pieces": ["y"],
            "logprobs": [-0.5],
            "evidence_problem": "token_ids_missing",
        },
    ],
}
WITH_IMAGES = [
    EVERY_FIELD
    | {"id": f"ex_images_{count}", "trajectory_id": "images", "protocol": "chat"}
    | {"request": {"messages": [user([image_part(png(n, 4, 4)) for n in range(count)])]}}
    | {"chat_request": None, "translated": False, "generations": EVERY_FIELD["generations"][:1]}
    for count in (1, 2)
]


def rollouts(session):
    """Fill a store with a rewarded group, and a trajectory of each other kind."""
    tape, chat = session.tape, session.chat
    tape.put("/api/v1/weight-version", json={"weight_version": "7"}).raise_for_status()
    tape.put("/api/v1/trajectories/preserved/pins", json={"seed": 3}).raise_for_status()
    base = "/r/run/g/task/t"
    chat(f"{base}/preserved", *PRESERVED[:1], reply=PRESERVED[1], temperature=0.5)
    chat(f"{base}/preserved", *PRESERVED[:3], reply=PRESERVED[3], stream=True)
    chat(f"{base}/tools", user("s"), reply=CALL, tools=TOOLS)
    chat(f"{base}/tools", user("s"), CALL, result("call_1"), tools=TOOLS)
    for text in "xy":
        chat(f"{base}/retried", user("t"), reply=said(text))
    chat("/t/no-ids", user("v"), choice={"token_ids": None})
    session.call("/t/raw/v1/completions", prompt="q")
    session.call("/t/messages/v1/messages", messages=[user("w")], max_tokens=9)
    session.call("/t/responses/v1/responses", input="m")
    session.upload(CHAT_FILE, {"trajectory_id": "every-field", "exchanges": [EVERY_FIELD]})
    labels = {"finished": True, "metrics": {"steps": 2}, "metadata": {"env": "é"}}
    for reward, name in enumerate(("retried", "tools", "preserved")):
        tape.label(name, reward=reward / 2, **labels)
    tape.api("/records")
