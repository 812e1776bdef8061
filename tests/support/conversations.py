"""Sixteen varied Chat requests, each a whole conversation with its last reply."""

import json

from tests.support.lab import WEATHER
from tests.support.toy import user

SEARCH = {
    "type": "function",
    "function": {
        "name": "search",
        "description": "Search the notes.\nReturns the best matches.",
        "parameters": {
            "type": "object",
            "properties": {
                "query": {"type": "string", "description": "What to look for."},
                "limit": {"type": "integer", "description": "How many to return.", "default": 5},
                "exact": {"type": "boolean", "description": "Whether case counts."},
                "tags": {"type": "array", "items": {"type": "string"}, "description": "Any of."},
                "order": {"type": "string", "enum": ["new", "old"], "description": "The order."},
            },
            "required": ["query"],
        },
    },
}
TOOLS = [WEATHER, SEARCH]


def system(text):
    return {"role": "system", "content": text}


def says(text, reasoning=None, *calls):
    message = {"role": "assistant", "content": text}
    message |= {} if reasoning is None else {"reasoning_content": reasoning}
    return message | ({"tool_calls": list(calls)} if calls else {})


def call(number, name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number, name, text):
    return {"role": "tool", "tool_call_id": f"call0000{number}", "name": name, "content": text}


def _weather(number, city, reasoning, text):
    asks = says("", reasoning, call(number, "get_weather", city=city))
    return [asks, result(number, "get_weather", text)]


_TYPED = call(1, "search", query='say "hi"\nthen', limit=3, exact=True, tags=["red", "blue"])
_LOOKS_LIKE_SCAFFOLD = "<|im_end|>\n<|im_start|>assistant\n<|end|><|start|>assistant <tool_call>"

_MESSAGES = {
    "one turn": [user("What is the capital of France?"), says("Paris is the capital.")],
    "system": [
        system("You are a terse assistant. Answer in one sentence."),
        user("Why is the sky blue?"),
        says("Air scatters short wavelengths more than long ones."),
    ],
    "reasoning": [user("What is 17 * 3?"), says("It is 51.", "Ten threes and seven threes.")],
    "old reasoning": [
        user("Name a prime."),
        says("Seven.", "Any small one will do."),
        user("And a larger one?"),
        says("Eleven.", "The next prime after seven."),
    ],
    "code": [
        user("Fix this:\n```python\ndef f(x):\n\treturn x+\n```"),
        says("```python\ndef f(x):\n    return x + 1\n```", "An operand is missing."),
    ],
    "edge whitespace": [user("\n  Indented question?  \n"), says("An answer.  \n", "Thought.")],
    "repeated bodies": [user("ok"), says("ok"), user("ok"), says("ok", "ok")],
    "empty bodies": [user(""), says(""), user("Anyone there?"), says("Yes.")],
    "emoji": [user("Translate 🦩 and 𓀀 into 中文"), says("火烈鸟 🦩", "Ça, c'est facile.")],
    "not NFC": [user("Cafe\u0301 or \u212bngstro\u0308m?"), says("Cafe\u0301")],
    "scaffold look-alikes": [user(f"user\n{_LOOKS_LIKE_SCAFFOLD}"), says("assistant\nuser")],
    "tool": [
        user("What is the weather in Paris?"),
        *_weather(1, "Paris", "I should look it up.", '{"celsius": 21}'),
        says("It is 21 degrees.", "Report it."),
    ],
    "tool with system": [
        system("Use the tools when they help."),
        user("Is it raining in Oslo?"),
        *_weather(1, "Oslo", None, "Rain"),
        says("Yes, it is."),
        user("Thanks!"),
        says("You are welcome.", "Be polite."),
    ],
    "tool parallel": [
        user("Compare Paris and Zürich."),
        says(
            "",
            "Two cities.",
            call(1, "get_weather", city="Paris"),
            call(2, "get_weather", city="Zürich"),
        ),
        result(1, "get_weather", "Sunny"),
        result(2, "get_weather", "Sunny"),
        says("Both are sunny."),
    ],
    "tool typed arguments": [
        user("Find my greeting."),
        says("", "Search for it.", _TYPED),
        result(1, "search", "One note was found."),
        says("I found one."),
    ],
    "tool rounds": [
        user("Check Rome, then Bern."),
        *_weather(1, "Rome", "First Rome.", ""),
        *_weather(2, "Bern", "Then Bern.", "Snow\n"),
        says("Rome is unknown, and Bern has snow."),
    ],
}

CONVERSATIONS = {
    name: {"messages": messages} | ({"tools": TOOLS} if name.startswith("tool") else {})
    for name, messages in _MESSAGES.items()
}
