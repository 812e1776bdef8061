"""What works on each stack, by each route. `make stack-table` writes it into the docs."""

import json
import re
import tempfile

import anthropic
import openai

from tests.live.test_preserve import MODEL, converse, logprob_errors
from tests.support import ROOT
from tests.support.lab import WEATHER, engine_url
from tests.support.replies import whole
from tests.support.servers import in_thread
from tests.support.support_table import table
from tests.support.toy import user

PAGE = ROOT / "docs" / "token-route.md"
STACKS = {
    "vllm": "vLLM 0.35.0",
    "vllm-0.24": "vLLM 0.24.0",
    "vllm-router": "vllm-router 0.1.17, vLLM 0.35.0",
    "sglang": "SGLang 1.0.1",
    "sglang-0.5.15": "SGLang 0.5.15",
    "sglang-0.5.12": "SGLang 0.5.12",
    "sglang-router": "sglang-router 0.3.2, SGLang 0.5.15",
}
COLUMNS = [
    *("Stack", "Route", "Ids", "Top logprobs", "Weight versions"),
    *("One record", "`response_format`", "`tool_choice`"),
]
_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}}
NAMED = {"type": "function", "function": {"name": "get_weather"}}


def ask(tape, script, **fields):
    """Return the whole Chat response, streamed or not, and its exchange."""
    fields = {"model": MODEL, "max_tokens": 200} | fields
    reply = tape.chat(fields.pop("messages", [user(f"Hi SAY[{script}]")]), **fields)
    return whole(reply), tape.exchanges(reply)[-1]


def row(stack, *, token_route):
    """Return the table's row, and the largest error of a trained logprob if there is a record."""
    settings = {"upstream": engine_url(stack), "token_route": token_route}
    with tempfile.TemporaryDirectory() as folder:
        with in_thread(data_dir=f"{folder}/a", top_logprobs=2, **settings) as tape:
            found = [_generation(tape, stream) for stream in (False, True)]
            grammars = [_format(tape), _tool_choice(tape)]
        has_ids = [g["token_ids"] and not g["evidence_problem"] for g in found]
        error = _one_record(data_dir=f"{folder}/b", **settings) if all(has_ids) else None
    cells = [
        _modes(has_ids),
        _modes([g["top_logprobs"] for g in found]),
        _modes([(g["weight_versions"] or [{}])[0].get("version") for g in found]),
        "yes" if error is not None and error < 1e-3 else "no",
    ]
    return [STACKS[stack], "token" if token_route else "Chat", *cells, *grammars], error


def _modes(whole_and_streamed):
    names = {(True, True): "yes", (True, False): "not streamed", (False, True): "streamed"}
    return names.get(tuple(map(bool, whole_and_streamed)), "no")


def _generation(tape, stream):
    return ask(tape, "tool", tools=[WEATHER], stream=stream)[1]["generations"][0]


def _format(tape):
    """The script would say no JSON, and make no call."""
    response, _ = ask(tape, "hello", response_format=FORMAT)
    if "choices" not in response:
        return "refused"
    message = response["choices"][0]["message"]
    if not re.fullmatch(r'\s*\{\s*"a"\s*:.*', message["content"] or "", re.DOTALL):
        return "no"
    json.loads(message["content"])
    reasoned = message.get("reasoning") or message.get("reasoning_content")
    return "yes" if reasoned else "without reasoning"


def _tool_choice(tape):
    response, _ = ask(tape, "hello", tools=[WEATHER], tool_choice=NAMED)
    if "choices" not in response:
        return "refused"
    calls = response["choices"][0]["message"].get("tool_calls") or []
    return "yes" if [call["function"]["name"] for call in calls] == ["get_weather"] else "no"


def _one_record(**settings):
    """The SDKs take 20 turns in each protocol, streamed and not, across a restart."""
    try:
        stored, _ = converse(2, preserve_history=True, **settings)
    except (openai.APIError, anthropic.APIError):
        return None
    for exchanges, records in stored:
        replies = [exchange["generations"][0]["message"] for exchange in exchanges]
        if not (
            all(reply.get("reasoning") or reply.get("reasoning_content") for reply in replies)
            and {len(reply.get("tool_calls") or []) for reply in replies} == {0, 1, 2}
            and {exchange["streamed"] for exchange in exchanges} == {False, True}
            and [generation["trained"] for generation in records[0]["generations"]] == [True] * 20
            and [record["content_attribution_complete"] for record in records] == [True]
        ):
            return None
    return logprob_errors([records[0] for _, records in stored]).max()


def main():
    results = []
    for stack in STACKS:
        for token_route in (False, True):
            results.append(row(stack, token_route=token_route))
            print(*results[-1], flush=True)
    largest = max(error for _, error in results if error is not None)
    text = table(COLUMNS, *(cells for cells, _ in results))
    text += f"\n\nThe largest error of a trained logprob was {largest:.1e}."
    place = re.compile(r"(?<=<!-- stack table -->\n).*?(?=<!-- end -->)", re.DOTALL)
    PAGE.write_text(place.sub(lambda _: f"\n{text}\n\n", PAGE.read_text()))


if __name__ == "__main__":
    main()
