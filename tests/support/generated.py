"""Seeded agents that talk to a model under any chat template, and a judge of their records.

The engine is transformers' rendering, and the judge reads only a record's bytes: every body is a
word that stands nowhere else. Neither uses the product, which is called only to preserve a prompt.
The product learns where a turn begins and ends by comparing renderings. Here that is looked up in
lists of each family's tags, so the two cannot make the same mistake.
"""

import copy
import itertools
import json
import random
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import jinja2
import numpy as np
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.draws import draw
from tests.support.judge import SPECIAL, Verdict, byte_vocabulary
from tests.support.vocabularies import trl_templates, vllm_templates
from tokentape.model import clock
from tokentape.preserve.notes import MissError
from tokentape.preserve.seams import Seams
from tokentape.tokenization.records import build_records
from tokentape.tokenization.templates.catalog import Tokenizers
from tokentape.tokenization.templates.chat_model import ChatModel
from tokentape.tokenization.templates.vocabulary import Vocabulary

SAMPLED, ASSISTANT, STOP, CONTENT = 2, 4, 8, 128
KINDS = {"S": "system", "U": "user", "O": "tool_result", "R": "reasoning", "T": "text"}
KINDS |= {"A": "tool_call", "D": "tool_schema"}
BODY = re.compile(r"Qz([SUORTAD])\d+zQ")
# How the assistant's role header ends. Read byte by byte, ChatGLM's is six unknown characters.
HEADERS = re.compile(
    r"<\|(?:assistant|assistant_start|message_model|extra_0)\|>|<｜Assistant｜>|<assistant>|<#bot#>"
    r"|<\|CHATBOT_TOKEN\|>(?:<\|START_RESPONSE\|>)?|(?:<\|turn>|<start_of_turn>)model|\[/INST\]"
    r"|<\|(?:im_)?start\|>assistant(?:<\|im_sep\|>)?|(?:Assistant|ASSISTANT|Falcon|### Response):"
    r"|assistant<\|(?:end_header_id|header_end|end_of_role)\|>|\n(?:答：|\ufffd{6})$"
)
# How tool results end, in the families whose model then goes on without a header.
RESULTS = re.compile(
    r"(?s).*(?:<tool_response\|>(?:<turn\|>)?|\[/TOOL_RESULTS\]|<｜tool▁outputs?▁end｜>)|\]"
)
# A generation prompt may supply these, or leave them to the model.
THINKING = re.compile(r"(?:\s|</?think>|<\|channel>thought|<channel\|>)*")
# The tokens on which these families' models stop. GLM's are the tags of the next role.
ENDS = re.compile(
    r"<eos>|<\|(?:im_end|eot_id|eom_id|eot|end_of_text|endoftext|assistant_end|tools_suffix|return"
    r"|call|eos|done|END_OF_TURN_TOKEN|content_model_end_sampling|end|user|observation)\|>"
    r"|<end_of_(?:turn|utterance)>|<turn\|>|<\|tool_response>|<｜end▁of▁sentence｜>|</assistant>|</s>"
)
REJECTED = (jinja2.TemplateError, TypeError)
MOVES = ("append", "append", "append", "retry", "edit", "branch", "delegate")


class Engine:
    """Serves a template as vLLM does. Its model writes a reply as the template would."""

    def __init__(self, template, preserves):
        self.template, self.tokenizer = template, byte_vocabulary(template)
        self.model = ChatModel(Vocabulary(self.tokenizer), SPECIAL, {"default": template})
        self.seams = Seams(self.model, "vllm", {}) if preserves else None
        self.takes_parts = re.search(r"for \w+ in [\w.\[\]'\"]*content\b", template)
        self.calls = []

    def render(self, request, opens=True):
        messages = copy.deepcopy(request["messages"])
        for message in messages:
            if self.takes_parts and message["role"] != "tool":
                message["content"] = [{"type": "text", "text": message["content"]}]
            if "reasoning" in message:
                message |= dict.fromkeys(("reasoning_content", "thinking"), message["reasoning"])
            for call in message.get("tool_calls", []):  # In the order of vLLM's request model.
                function = call["function"]
                function |= {"arguments": json.loads(function.pop("arguments"))}
                function["name"], call["type"] = function.pop("name"), call.pop("type")
        options = {"chat_template": self.template, "add_generation_prompt": opens, **SPECIAL}
        return render_jinja_template([messages], request.get("tools"), **options)[0][0]

    def written(self, request, reply):
        asked = after_bodies(self.render(request))
        whole = self.render(request | {"messages": [*request["messages"], reply]}, opens=False)
        own = [m for m in BODY.finditer(whole) if m[0] in json.dumps(reply)]
        if not own:
            raise jinja2.TemplateError("It does not show this reply.")
        gap = after_bodies(whole[: own[0].start()])
        lead, supplied = gap[header_end(gap) or 0 :], asked[header_end(asked) or len(asked) :]
        for piece in re.findall(r"(?s)<[^<>]*>|\w+|.", supplied):
            lead = (lead if piece.isspace() else lead.lstrip(" ")).removeprefix(piece)
        end = ENDS.search(whole, own[-1].end())
        rest = whole[own[0].start() : end.end()] if end else whole[own[0].start() :].rstrip()
        return lead + rest + "<eos>" * (not end)

    def answer(self, request, reply, earlier):
        """`earlier` has the call that gave each unchanged reply, by the conversation up to it."""
        prompt, notes = self.tokenizer.encode(self.render(request)).ids, {}
        output = self.tokenizer.encode(self.written(request, reply)).ids
        messages = request["messages"]
        at = max((n for n, m in enumerate(messages) if m["role"] == "assistant"), default=-1)
        if self.seams and (parent := earlier.get(json.dumps(messages[: at + 1]))):
            (before,) = parent.generations
            with suppress(MissError):
                if seam := self.seams.after_reply(request, at, before.token_ids):
                    prompt = np.concatenate([before.prompt_token_ids, before.token_ids, seam.ids])
                    notes = {"preserve_history": {"outcome": "preserved", "exchange_id": parent.id}}
        now = clock.now()
        fields = {"started_at": now, "ended_at": now, "engine": "vllm", "notes": notes}
        logprobs = {"logprobs": np.full(len(output), -1.0 - len(self.calls))}
        call = draw(prompt, output, request=request, reply=reply, generation=logprobs, **fields)
        self.calls.append(call)
        return call


def after_bodies(text):
    return text[max((match.end() for match in BODY.finditer(text)), default=0) :]


def header_end(gap):
    """Return where the model's part begins in the text between two bodies, if that shows."""
    found = HEADERS.search(gap) or RESULTS.match(gap)
    return found and found.end()


class Agent:
    def __init__(self, engine, seed, with_tools):
        self.engine, self.random, self.numbers = engine, random.Random(seed), itertools.count()
        city = {"city": {"type": "string", "description": "Where."}}
        function = {"name": "look", "description": self.body("D")}
        function["parameters"] = {"type": "object", "properties": city, "required": ["city"]}
        self.settings = (
            {"tools": [{"type": "function", "function": function}]} if with_tools else {}
        )
        self.earlier = {}

    def body(self, kind):
        return f"Qz{kind}{next(self.numbers)}zQ"

    def opening(self):
        system = [{"role": "system", "content": self.body("S")}] * self.random.randrange(2)
        return [*system, {"role": "user", "content": self.body("U")}]

    def reply(self):
        reply = {"role": "assistant", "content": self.body("T")}
        if self.random.random() < 0.5:
            reply["reasoning"] = self.body("R")
        if self.settings and self.random.random() < 0.6:
            reply["tool_calls"] = [self.call() for _ in range(self.random.choice([1, 1, 2]))]
            reply["content"] *= self.random.random() < 0.25
        return reply

    def call(self):
        function = {"name": "look", "arguments": json.dumps({"city": self.body("A")})}
        return {"id": f"call{next(self.numbers):05}", "type": "function", "function": function}

    def following(self, reply):
        results = [
            {"role": "tool", "tool_call_id": call["id"], "name": "look", "content": self.body("O")}
            for call in reply.get("tool_calls", [])
        ]
        return results or [{"role": "user", "content": self.body("U")}]

    def ask(self, messages):
        """Return the conversation with its reply, or None if the template rejects it."""
        request, reply = self.settings | {"messages": messages}, self.reply()
        try:
            call = self.engine.answer(request, reply, self.earlier)
        except REJECTED:
            return None
        self.earlier[json.dumps([*messages, reply])] = call
        return [*messages, reply]

    def run(self, moves):
        messages = None
        for move in self.random.choices(MOVES, k=moves):
            if messages is None or move == "delegate":
                delegated = self.ask(self.opening())
                messages = messages or delegated
                continue
            kept = copy.deepcopy(messages)
            if move == "branch":
                replies = [at for at, m in enumerate(kept) if m["role"] == "assistant"]
                kept = kept[: self.random.choice(replies) + 1]
            if move == "edit":
                edited = self.random.choice([m for m in kept if m["content"]])
                edited["content"] = self.body(edited["content"][2])
            asked = kept[:-1] if move == "retry" else kept + self.following(kept[-1])
            messages = self.ask(asked) or messages


def wrong_losses(calls, records):
    """Each sampled token has a loss once, after the ids and with the logprob that it had."""
    sampled, trained = Counter(), Counter()
    for (drawn,) in (call.generations for call in calls):
        ids = np.concatenate([drawn.prompt_token_ids, drawn.token_ids]).tolist()
        places = range(len(drawn.prompt_token_ids), len(ids))
        sampled.update((hash(tuple(ids[: at + 1])), drawn.logprobs[0]) for at in places)
    for record in records:
        ids, places = record.token_ids.tolist(), np.flatnonzero(record.loss_mask)
        trained.update((hash(tuple(ids[: at + 1])), record.logprobs[at]) for at in places)
    return [] if trained == sampled else ["the losses are not those of the sampled tokens"]


def wrong_labels(engine, record):
    """A record without ids has no spans and no CONTENT, so only its turns are judged."""
    last = next(c for c in engine.calls if c.id == record.generations[-1].exchange_id)
    request = last.request_body.value
    messages = [*request["messages"], last.generations[0].message]
    owners = {m[0]: at for at, sent in enumerate(messages) for m in BODY.finditer(json.dumps(sent))}
    pieces = [engine.tokenizer.decode([n], False) for n in record.token_ids.tolist()]
    text, sizes = "".join(pieces), [len(piece) for piece in pieces]
    flags, bodies = np.repeat(record.flags, sizes), list(BODY.finditer(text))
    is_turn, may_be_turn, is_body = flags & ASSISTANT > 0, *np.zeros((2, len(text)), bool)
    for body in bodies:
        is_body[slice(*body.span())], may_be_turn[slice(*body.span())] = True, body[1] in "RTA"
    if not is_turn[may_be_turn].all():
        yield "a reply is in no turn"
    edges = [0, *(at for body in bodies for at in body.span()), len(text)]
    sides = [None, *(owners.get(body[0]) if body[1] in "RTA" else None for body in bodies), None]
    for start, end, before, after in zip(edges[::2], edges[1::2], sides, sides[1:], strict=False):
        gap, low = text[start:end], start
        if before is not None and before == after:
            may_be_turn[start:end] = True
            continue
        if before is not None and (stop := ENDS.search(text, start, end)):
            low = stop.end()
            if not is_turn[start:low].all() or not flags[low - 1] & STOP:
                yield f"the turn does not end with {text[start:low]!r}"
        elif before is not None:
            # Without a token that ends it, the turn may have what closes a call, and no other tag.
            low = start + len(re.match(r"(?:[\s\"'})\]]|</[^<>]*>)*", gap)[0])
        may_be_turn[start:low] = True
        if after is None:
            continue
        if (header := header_end(gap)) is None and before is None:
            yield f"the judge knows no header in {gap!r}"
        high = start + header if header else low
        may_be_turn[high:end] = True
        asked = after_bodies(engine.render(request | {"messages": messages[:after]}))
        is_as_asked = gap.startswith(asked) and start + len(asked) >= high
        begun = start + len(asked) if is_as_asked else THINKING.match(text, high, end).end()
        if not is_turn[begun:end].all():
            yield f"the turn does not begin with {text[begun:end]!r}"
    if extra := "".join(text[at] for at in np.flatnonzero(is_turn & ~may_be_turn)):
        yield f"{extra[:80]!r} is in a turn"
    if not record.content_attribution_complete:
        return
    by_token = [(s.kind, s.message_index) for s in record.spans for _ in range(s.start, s.end)]
    labels = [label for label, size in zip(by_token, sizes, strict=True) for _ in range(size)]
    if (flags[flags & SAMPLED > 0] & (ASSISTANT | CONTENT) != ASSISTANT | CONTENT).any():
        yield "a sampled token is not assistant content"
    for body in bodies:
        if set(labels[slice(*body.span())]) != {(KINDS[body[1]], owners.get(body[0]))}:
            yield f"{KINDS[body[1]]} is {set(labels[slice(*body.span())])}"
    is_content = np.array([kind not in ("scaffold", "tool_schema") for kind, _ in labels])
    if (is_content != (flags & CONTENT > 0)).any():
        yield "the flags are not those of the spans"
    if extra := "".join(text[at] for at in np.flatnonzero(is_content & ~may_be_turn & ~is_body)):
        yield f"{extra[:80]!r} is content"


def without_ids(call):
    """Return the call as a hosted API or an import would give it."""
    missing = dict.fromkeys(("prompt_token_ids", "token_ids", "logprobs"))
    return replace(call, generations=[replace(drawn, **missing) for drawn in call.generations])


def takes_tools(template):
    """Whether a model is told of the tools, and is shown what they return."""
    agent = Agent(Engine(template, preserves=False), 0, with_tools=True)
    calling = {"role": "assistant", "content": "", "tool_calls": [agent.call()]}
    messages = [{"role": role, "content": "Go"} for role in ("system", "user")]
    messages += [calling, *agent.following(calling)]
    try:
        prompt = agent.engine.render(agent.settings | {"messages": messages})
    except REJECTED:
        return False
    return {"D", "O"} <= set(BODY.findall(prompt))


def judge_agents(template, seeds, moves=10):
    """Run an agent for each seed, with and without preserved history, and sort their records."""
    verdict, has_tools = Verdict([], [], []), takes_tools(template)
    for preserves in (False, True):
        engine = Engine(template, preserves)
        for seed in seeds:
            name, engine.calls = f"seed {seed}{', preserved' * preserves}", []
            Agent(engine, seed, with_tools=has_tools and seed % 4 > 0).run(moves)
            records = build_records(engine.calls, Tokenizers(engine.model))
            wrong = wrong_losses(engine.calls, records)
            for record in records:
                if record.content_attribution_complete:
                    verdict.proved.append(name)
                    wrong += wrong_labels(engine, record)
                else:
                    verdict.refused.append(f"{name}: {record.attribution_failure}")
            if engine.calls and not preserves:
                composed = build_records(
                    [*map(without_ids, engine.calls)], Tokenizers(engine.model)
                )
                wrong += ["no record without ids"] * (not composed)
                wrong += (f"without ids, {m}" for r in composed for m in wrong_labels(engine, r))
            verdict.wrong.extend(f"{name}: {mistake}" for mistake in dict.fromkeys(wrong))
    return verdict


def survey():
    """Return the verdict on each of TRL's and vLLM's templates, and whether it takes tools."""
    sources = {path.stem: path.read_text() for path in [*trl_templates(), *vllm_templates()]}
    return {n: (judge_agents(text, range(8)), takes_tools(text)) for n, text in sources.items()}
