"""A support agent's traffic on Qwen3's vocabulary, with sensitive values planted in it.

The values are drawn at run time, so that no file holds one that looks real.
"""

import json
import random
import string
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

import numpy as np
import pyarrow.parquet as pq

from tests.support.conversations import call, result, says, system
from tests.support.draws import draw
from tests.support.toy import user
from tests.support.vocabularies import STOCK, folder, tokenizer
from tokentape.capture_store.trajectories import set_turn_labels
from tokentape.model import clock
from tokentape.model.exchange import Protocol, Status
from tokentape.model.jsonio import Document

ACCOUNT_PATTERN = r"ACCT-\d{8}"
ALPHANUMERIC = string.ascii_letters + string.digits
_TOPICS = ("refund", "parcel", "invoice", "login", "upgrade", "warranty", "voucher", "address")


def letters(chance, count, alphabet=ALPHANUMERIC):
    return "".join(chance.choices(alphabet, k=count))


def card_number(chance, start="4", length=16):
    digits = start + letters(chance, length - len(start) - 1, string.digits)
    doubled = (sum(divmod(int(d) * (2 - n % 2), 10)) for n, d in enumerate(reversed(digits)))
    return digits + str(-sum(doubled) % 10)


VALUES = {
    "credential": lambda c: c.choice(["sk_" + "live_", "gh" + "p_"]) + letters(c, 36),
    "email": lambda c: f"{letters(c, 5, string.ascii_lowercase)}.{letters(c, 6)}@mail.example",
    "phone": lambda c: f"+1415{c.randrange(2_000_000, 9_999_999)}",
    "card": card_number,
    "custom": lambda c: f"ACCT-{letters(c, 8, string.digits)}",
}


def lookup_tool(description="Look a customer up."):
    query = {"type": "string", "description": "What to look for."}
    parameters = {"type": "object", "properties": {"query": query}}
    function = {"name": "lookup", "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


@dataclass
class Ticket:
    """One trajectory, before it is served."""

    name: str
    messages: list
    labels: dict
    tools: list = field(default_factory=lambda: [lookup_tool()])
    request: dict = field(default_factory=dict)
    fields: dict = field(default_factory=dict)
    hidden_reasoning: str | None = None
    """Of the last reply, where only its ids hold it."""
    more: list = field(default_factory=list)
    planted: tuple | None = None
    """The place, the kind and the value."""

    def exchanges(self):
        served = []
        for at, reply in enumerate(self.messages):
            if reply["role"] == "assistant":
                served.append(self._served(self.messages[:at], reply))
        return served + self.more

    def _served(self, asked, reply):
        written = reply
        if self.hidden_reasoning and reply is self.messages[-1]:
            written = reply | {"reasoning_content": self.hidden_reasoning}
        before = self._text(asked, add_generation_prompt=True)
        said = self._text([*asked, written]).removeprefix(before).removesuffix("\n")
        prompt, output = (encoded(text) for text in (before, said))
        table = np.array(output, np.int32)[:, None]
        generation = {"stop_tokens": 1, "top_token_ids": table, "top_logprobs": table * 0 - 0.5}
        request = {"model": "policy", "messages": asked, "tools": self.tools} | self.request
        fields = {"base_model": str(folder("qwen3")), "started_at": (now := clock.now())}
        fields |= {"ended_at": now, "response_body": Document.of({"choices": [{"message": reply}]})}
        fields |= self.fields
        return draw(prompt, output, request=request, reply=reply, generation=generation, **fields)

    def _text(self, messages, **options):
        joined = [
            m | {"content": "".join(part["text"] for part in m["content"])}
            if isinstance(m["content"], list)
            else m
            for m in messages
        ]
        loaded = tokenizer("qwen3")
        return loaded.apply_chat_template(joined, self.tools, tokenize=False, **STOCK, **options)


def encoded(text):
    return tokenizer("qwen3").encode(text, add_special_tokens=False)


def ticket(number, question=None):
    """Two in a row are a group, with one prompt and different rewards."""
    topic = _TOPICS[number // 2 % len(_TOPICS)]
    messages = [
        system("You answer customers of a shop."),
        user(question or f"I have a question on my {topic}, case {number // 2}."),
        says("", "I should look it up.", call(1, "lookup", query=topic)),
        result(1, "lookup", json.dumps({"status": "open"})),
        says(f"Your {topic} is being handled, says desk {number}.", "It is open."),
        user("Thank you."),
        says("You are welcome.", "Be polite."),
    ]
    labels = {"group": f"case-{number // 2}", "reward": number % 2, "metadata": {"shop": "north"}}
    return Ticket(f"ticket-{number}", messages, labels)


def _set(at, name, spell):
    def plant(ticket, value):
        ticket.messages[at] = ticket.messages[at] | {name: spell(value)}

    return plant


def _arguments(spell):
    def calls(value):
        made = call(1, "lookup")
        return [made | {"function": {"name": "lookup", "arguments": spell(value)}}]

    return _set(2, "tool_calls", calls)


def _escaped(value):
    return '{"query": "first line\\n' + "".join(f"\\u{ord(c):04x}" for c in value) + '"}'


def _in_parts(value):
    texts = (f"Use {value[:6]}", f"{value[6:]} please.")
    return [{"type": "text", "text": text} for text in texts]


def _completion_of_ids(ticket, value):
    prompt = encoded(f"Note {value} and")
    reply, fields = {"content": " go on."}, {"protocol": Protocol.COMPLETIONS}
    fields |= {"base_model": str(folder("qwen3"))}
    ticket.more += [
        draw(prompt, encoded(" go on."), request={"prompt": prompt}, reply=reply, **fields)
    ]


def _failed_call(ticket, value):
    fields = {"status": Status.ERROR, "generations": [], "error": f"No user {value} is known."}
    ticket.more += [draw([], request={"messages": [user("Who am I?")]}, **fields)]


PLACES = {
    "system": _set(0, "content", "You answer customers. Escalate with {}.".format),
    "first question": _set(1, "content", "Mine is {}. Where is my order?".format),
    "reasoning": _set(2, "reasoning_content", "It must be ({}), I think.".format),
    "arguments": _arguments(lambda value: json.dumps({"query": value})),
    "escaped arguments": _arguments(_escaped),
    "number in arguments": _arguments(
        lambda value: json.dumps({"query": int(value) if value.isdigit() else value})
    ),
    "JSON in JSON": _set(3, "content", lambda v: json.dumps({"a": json.dumps({"b": f"\n{v}"})})),
    "address in a result": _set(3, "content", lambda v: f"https://shop.example/?u={quote(v)}&x=1"),
    "reply": _set(4, "content", "I have noted **{}**.".format),
    "parts": _set(5, "content", _in_parts),
    "tool schema": lambda t, v: t.tools.append(lookup_tool(f"Such as {v}")),
    "ids alone": lambda t, v: setattr(t, "hidden_reasoning", f"Do not say {v} aloud."),
    "prompt of ids": _completion_of_ids,
    "failed call": _failed_call,
    "request's user": lambda t, v: t.request.update(user=v),
    "request's metadata": lambda t, v: t.request.update(metadata={"who": v}),
    "template arguments": lambda t, v: t.request.update(chat_template_kwargs={"who": v}),
    "stop string": lambda t, v: t.fields.update(sampling={"stop": [v]}),
    "thread": lambda t, v: t.fields.update(thread=v),
    "turn's metadata": lambda t, v: t.fields.update(metadata={"by": v}),
    "metadata": lambda t, v: t.labels.update(metadata={"customer": {"known as": [v]}}),
    "metadata key": lambda t, v: t.labels.update(metadata={v: True}),
    "metric name": lambda t, v: t.labels.update(metrics={f"seen {v}": 1}),
    "trajectory name": lambda t, v: setattr(t, "name", f"chat with {v}"),
    "group name": lambda t, v: t.labels.update(group=v),
    "run name": lambda t, v: t.labels.update(run=v),
}


def week(count, seed=0, start=0):
    """Yield tickets, of which two in three hold a value. Places and kinds take turns."""
    chance, places, kinds = random.Random(seed), list(PLACES), list(VALUES)
    for number in range(start, start + count):
        made = ticket(number)
        if number % 3:
            turn = number - number // 3 - 1
            place, kind = places[turn % len(places)], kinds[(turn + seed) % len(kinds)]
            made.planted = (place, kind, VALUES[kind](chance))
            PLACES[place](made, made.planted[2])
        yield made


def add(store, *tickets):
    for one in tickets:
        store.add(one.name, *(calls := one.exchanges()), **one.labels)
        if "metadata" in one.fields:
            with store.database.writing() as write:
                set_turn_labels(write, calls[0].id, {"metadata": one.fields["metadata"]})


def everything_in(out, family="qwen3"):
    """Return all that the files under a folder say: their names, text and what their ids spell."""
    found = []

    def collect(value):
        if isinstance(value, dict):
            for item in [*value, *value.values()]:
                collect(item)
        elif isinstance(value, list):
            flat = [item[0] if isinstance(item, list) and item else item for item in value]
            if flat and all(type(item) is int and item < 300_000 for item in flat):
                collect(tokenizer(family).decode([item for item in flat if item >= 0]))
                return
            found.append("".join(str(i.get("text")) for i in value if isinstance(i, dict)))
            for item in value:
                collect(item)
        else:
            text = str(value)
            plain = text.encode("ascii", "ignore").replace(b"\\u00", b"%").decode()
            found.extend({text, unquote(text), unquote(plain)})

    for path in (path for path in out.rglob("*") if path.is_file()):
        found.append(str(path.relative_to(out)))
        if path.suffix == ".parquet":
            collect(pq.read_table(path).to_pylist())
        else:
            found.append(text := path.read_text())
            if path.suffix in (".jsonl", ".ndjson"):
                collect(list(map(json.loads, text.splitlines())))
    return "\n".join(found)


def leaked(tickets, text):
    """Return the places and kinds of the planted values that are in the text."""
    planted = (one.planted for one in tickets if one.planted)
    return [(place, kind) for place, kind, value in planted if value.lstrip("+") in text]
