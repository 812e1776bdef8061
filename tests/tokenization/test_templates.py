"""Every chat template that TRL ships, judged by transformers' own rendering.

The judge knows nothing of marks: it changes one field's letters, renders with transformers, and
sees which characters move. A token is a byte or a tag, so labels can be compared that finely.
"""

import copy
import json
import re
import string

import jinja2
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.conversations import CONVERSATIONS
from tests.support.vocabularies import folder
from tokentape import TokenFlag
from tokentape.tokenization.catalog import Tokenizers
from tokentape.tokenization.composing import tokenize_messages
from tokentape.tokenization.failures import AttributionError
from tokentape.tokenization.rendering.chat_model import ChatModel
from tokentape.tokenization.rendering.jinja import loops_over_content
from tokentape.tokenization.rendering.vocabulary import Vocabulary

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
        preserve_thinking=True,
        clear_thinking=False,
        drop_thinking=False,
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
    assert record.token_ids.tolist() == encoding.ids[: len(record.token_ids)]
    labels = [("scaffold", None)] * len(text)
    for span in record.spans:
        start, end = encoding.offsets[span.start][0], encoding.offsets[span.end - 1][1]
        labels[start:end] = [(span.kind, span.message_index)] * (end - start)
    for (holder, key), label in fields(request):
        positions = moved(template, request, text, holder, key)
        yield from (f"{label} is {labels[at]}" for at in positions if labels[at] != label)
        # A body's label must not spill over: what has it is that body, perhaps trimmed or escaped.
        labelled = "".join(c for c, found in zip(text, labels, strict=True) if found == label)
        spellings = (holder[key], holder[key].strip(), json.dumps(holder[key])[1:-1])
        if label[0] in ("system", "user", "tool_result") and labelled not in ("", *spellings):
            yield f"{label} covers {labelled!r}"
    for span in record.spans:
        flags = record.flags[span.start : span.end]
        is_content = span.kind not in ("scaffold", "tool_schema")
        if ((flags & TokenFlag.CONTENT.value > 0) != is_content).any():
            yield f"the flags of {span}"


def judge(path):
    """Return the conversations that were proved, those that were refused, and any mistakes."""
    template = path.read_text()
    tokenizer = byte_vocabulary(template)
    tokenizers = Tokenizers(ChatModel(Vocabulary(tokenizer), SPECIAL, {}), chat_template=template)
    proved, refused, wrong = [], [], []
    for name, sent in CONVERSATIONS.items():
        request = prepared(sent, template)
        try:
            text = reference(template, request)
        except (jinja2.TemplateError, TypeError):
            continue
        try:
            record = tokenize_messages(request, {}, tokenizers, model=None)
        except AttributionError as error:
            refused.append(f"{name}: {error.failure} {error.detail}")
            continue
        proved.append(name)
        wrong += [f"{name}: {m}" for m in set(mistakes(template, request, text, record, tokenizer))]
    return proved, refused, wrong


@pytest.fixture(scope="module")
def verdicts():
    return {path.stem: judge(path) for path in sorted(folder("templates").glob("*.jinja"))}


def test_trls_templates_are_proved_and_none_is_mislabelled(verdicts):
    refused = {name: why for name, (proved, why, _) in verdicts.items() if why or len(proved) < 10}
    print(
        len(verdicts),
        sum(len(proved) for proved, _, _ in verdicts.values()),
        *refused.items(),
        sep="\n",
    )

    assert {name: wrong for name, (_, _, wrong) in verdicts.items() if wrong} == {}
    assert len(verdicts) - len(refused) >= 100, refused
