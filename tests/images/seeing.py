"""Qwen3.5's own template and vocabulary, with a token for each 32 pixels of an image's width."""

import re
import struct

from tests.support import toy
from tests.support.draws import draw
from tests.support.messages import text
from tests.support.pictures import image_part, png
from tests.support.vocabularies import chat_model, tokenizer
from tokentape.model.images import bytes_in, media_of
from tokentape.tokenization.records import build_records
from tokentape.tokenization.templates.catalog import Tokenizers

PAD = "<|image_pad|>"
THOUGHT, REPLY = "Look", "Seen."
SAID = {"role": "assistant", "reasoning_content": THOUGHT, "content": REPLY}
A, B, C, WIDE = png(1), png(2), png(3), png(4, width=224)


def shows(*parts):
    """Bytes are pictures."""
    made = {bytes: image_part, str: text, dict: dict}
    return toy.user([made[type(part)](part) for part in parts])


def _size(url):
    data = bytes_in(url)
    return struct.unpack(">I", data[16:20])[0] // 32 if data.startswith(b"\x89PNG") else 4


def ids_of(words):
    return tokenizer("qwen3.5").encode(words, add_special_tokens=False)


def ids_for(messages):
    """Return the ids of the prompt, and of the reply."""
    loaded = tokenizer("qwen3.5")
    messages = [m | SAID if m["role"] == "assistant" else m for m in messages]
    rendered = loaded.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    sizes = iter([_size(medium.url or "") for medium in media_of(messages)])
    expanded = re.sub(re.escape(PAD), lambda _: PAD * next(sizes, 1), rendered)
    return ids_of(expanded), ids_of(f"{THOUGHT}\n</think>\n\n{REPLY}<|im_end|>")


def answer(seen, reply):
    whole = toy.completion(seen.json, SAID, ids=ids_for(seen.json["messages"]))
    reply.stream(toy.chunks(whole)) if seen.json.get("stream") else reply.send(whole)


def call(*messages, **fields):
    request = {"messages": list(messages)}
    return draw(*ids_for(messages), request=request, reply=SAID, engine="vllm", **fields)


def rollout(*asked):
    """A call for each message, which holds those before it and their replies."""
    said = [message for one in asked for message in (one, SAID)]
    return [call(*said[:end]) for end in range(1, len(said), 2)]


def build(*exchanges):
    return build_records(exchanges, Tokenizers(chat_model("qwen3.5")))
