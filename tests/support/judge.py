"""Attribution under any chat template, judged by transformers' own rendering.

The judge knows nothing of marks: it changes one field's letters, renders with transformers, and
sees which characters move. A token is a byte or a tag, so labels can be compared that finely.
"""

import copy
import json
import re
import string
from typing import NamedTuple

import jinja2
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.conversations import CONVERSATIONS
from tests.support.draws import draw
from tokentape import TokenFlag
from tokentape.model import clock
from tokentape.tokenization.records import build_records
from tokentape.tokenization.templates.catalog import Tokenizers
from tokentape.tokenization.templates.chat_model import ChatModel
from tokentape.tokenization.templates.jinja import loops_over_content
from tokentape.tokenization.templates.patches import PRESERVING
from tokentape.tokenization.templates.vocabulary import Vocabulary

SPECIAL = {"bos_token": "<bos>", "eos_token": "<eos>"}
KINDS = {"system": "system", "user": "user", "tool": "tool_result", "assistant": "text"}
# Not the shift by one that the product's own check uses, and no letter keeps its place.
MIRRORED = str.maketrans(string.ascii_lowercase + "火Çü", string.ascii_lowercase[::-1] + "水Éö")
TAG = re.compile(r"(<[^<>\s\"']{1,40}>)")


def byte_vocabulary(template):
    vocab = {byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(sorted({*TAG.findall(template), *SPECIAL.values()}))
    return tokenizer


def reference(template, request):
    rendered, _ = render_jinja_template(
        [request["messages"]],
        request.get("tools"),
        chat_template=template,
        add_generation_prompt=request["add_generation_prompt"],
        **PRESERVING,
        **SPECIAL,
    )
    return rendered[0]


def prepared(request, template):
    request = copy.deepcopy(request)
    for message in request["messages"]:
        if message["role"] != "tool" and loops_over_content(template):
            message["content"] = [{"type": "text", "text": message["content"]}]
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return request


def fields(request):
    """Yield each place that holds a body, with the label that its characters should get."""
    for index, message in enumerate(request["messages"]):
        is_text = isinstance(message["content"], str)
        place = (message, "content") if is_text else (message["content"][0], "text")
        yield place, (KINDS[message["role"]], index)
        if "reasoning_content" in message:
            yield (message, "reasoning_content"), ("reasoning", index)
        for call in message.get("tool_calls", []):
            arguments = call["function"]["arguments"]
            yield (arguments, next(iter(arguments))), ("tool_call", index)
    for tool in request.get("tools", []):
        yield (tool["function"], "description"), ("tool_schema", None)


def moved(template, request, text, holder, key):
    body = holder[key]
    parts = TAG.split(body)
    holder[key] = "".join(p if n % 2 else p.translate(MIRRORED) for n, p in enumerate(parts))
    again, holder[key] = reference(template, request), body
    assert len(again) == len(text)
    return [at for at, (one, other) in enumerate(zip(text, again, strict=True)) if one != other]


def mistakes(template, request, text, record, tokenizer):
    encoding = tokenizer.encode(text)
    labels, offsets = [("scaffold", None)] * len(text), encoding.offsets
    for span in (span for span in record.spans if span.start < len(encoding)):
        start, end = offsets[span.start][0], offsets[min(span.end, len(encoding)) - 1][1]
        labels[start:end] = [(span.kind, span.message_index)] * (end - start)
    for (holder, key), label in fields(request):
        positions = moved(template, request, text, holder, key)
        yield from (f"{label} is {labels[at]}" for at in positions if labels[at] != label)
        # A body's label must not spill over: what has it is that body, perhaps trimmed or escaped.
        labelled = "".join(c for c, found in zip(text, labels, strict=True) if found == label)
        body = holder[key]
        spellings = (body, body.strip(), json.dumps(body)[1:-1], body.replace("<|", "< |"))
        if label[0] in ("system", "user", "tool_result") and labelled not in ("", *spellings):
            yield f"{label} covers {labelled!r}"
    for span in record.spans:
        flags = record.flags[span.start : span.end]
        is_content = span.kind not in ("scaffold", "tool_schema")
        if ((flags & TokenFlag.CONTENT.value > 0) != is_content).any():
            yield f"the flags of {span}"


def served(request, text, tokenizer, tokenizers):
    """Return the record of a call whose prompt is `text`."""
    ids = tokenizer.encode(text).ids
    request = request | {"chat_template_kwargs": PRESERVING}
    call = draw(ids, ids[-1:], request=request, started_at=clock.now())
    return build_records([call], tokenizers)[0]


class Verdict(NamedTuple):
    proved: list
    refused: list
    wrong: list


def judge(path):
    """Sort the conversations that a template accepts by what attribution makes of them."""
    template = path.read_text()
    tokenizer = byte_vocabulary(template)
    tokenizers = Tokenizers(ChatModel(Vocabulary(tokenizer), SPECIAL, {}), chat_template=template)
    verdict = Verdict([], [], [])
    for name, sent in CONVERSATIONS.items():
        whole = prepared(sent, template) | {"add_generation_prompt": False}
        asked = whole | {"messages": whole["messages"][:-1], "add_generation_prompt": True}
        try:
            text, prompt = reference(template, whole), reference(template, asked)
        except (jinja2.TemplateError, TypeError):
            continue
        record = served(whole, text, tokenizer, tokenizers)
        failure = served(asked, prompt, tokenizer, tokenizers).attribution_failure
        if failure := failure or record.attribution_failure:
            verdict.refused.append(f"{name}: {failure}")
        else:
            verdict.proved.append(name)
            found = set(mistakes(template, whole, text, record, tokenizer))
            verdict.wrong.extend(f"{name}: {mistake}" for mistake in found)
    return verdict
