"""The toy template of `draws.py`, as a real tokenizer.

`<u>` is 1, `<e>` 2, `<a>` 3, `<think>` 7 and `</think>` 8. The words are in `WORDS`: A asks "q" and
answers "xy", then B asks "r" and answers "z".
"""

import functools

import jinja2
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.support import toy
from tests.support.draws import A, B, draw
from tokentape.tokenization.templates.chat_model import ChatModel
from tokentape.tokenization.templates.vocabulary import Vocabulary

TAGS = {"<u>": 1, "<e>": 2, "<a>": 3, "<s>": 4, "<t>": 5, "<think>": 7, "</think>": 8}
WORDS = {"q": 10, "r": 11, "s": 12, "t": 13, "x": 20, "y": 21, "z": 22, "w": 23, "v": 24, "m": 30}
_MERGED = {"he": 40, "llo": 41, "hello": 42, "ll": 43, "Ã": 50, "©": 51, "Ã¨": 52, "ĊĊ": 53}
_MERGES = [("h", "e"), ("l", "l"), ("ll", "o"), ("he", "llo"), ("Ã", "¨"), ("Ċ", "Ċ")]

TEMPLATE = (
    "{% set ns = namespace(last_user_index=-1) %}"
    "{% for m in messages %}{% if m.role == 'user' %}"
    "{% set ns.last_user_index = loop.index0 %}{% endif %}{% endfor %}"
    "{% for m in messages %}<{{ m.role[0] }}>"
    "{% if m.reasoning_content and loop.index0 > ns.last_user_index %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}"
    "{% for call in m.tool_calls or [] %}"
    "{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{% if m.role == 'assistant' %}<e>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)


@functools.cache
def backend():
    """Every other byte is a token from 100 on. "é" is 50, 51 and "è" is 52."""
    vocab = TAGS | WORDS | _MERGED
    free = [n for n in range(100) if n not in vocab.values()]
    vocab |= {f"<unused{n}>": n for n in free}
    others = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - set(vocab))
    vocab |= {byte: n for n, byte in enumerate(others, 100)}
    tokenizer = Tokenizer(models.BPE(vocab, _MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    return tokenizer


def chat_model(template=TEMPLATE):
    """`Tokenizers` takes this in place of a tokenizer, and it needs no transformers."""
    templates = {"default": template} if template else {}
    return ChatModel(Vocabulary(backend()), {"eos_token": "<e>"}, templates)


def save(folder, template=TEMPLATE):
    """Write a folder that `get_tokenizer` loads."""
    folder.mkdir(parents=True, exist_ok=True)
    backend().save(str(folder / "tokenizer.json"))
    config = '{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<e>"}'
    (folder / "tokenizer_config.json").write_text(config)
    (folder / "chat_template.jinja").write_text(template)
    return folder


def prompt_ids(request):
    prompt = jinja2.Template(TEMPLATE).render(request, add_generation_prompt=True)
    return backend().encode(prompt).ids


def answer(seen, reply):
    """An upstream's `answer`: a vLLM that runs this tokenizer, and says "OK." to every chat."""
    ids = prompt_ids(seen.json), backend().encode("OK.<e>").ids
    whole = toy.completion(seen.json, {"content": "OK."}, ids=ids)
    reply.stream(toy.chunks(whole)) if seen.json.get("stream") else reply.send(whole)


def chat(*texts):
    """A request in which the user and the assistant take turns."""
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


def a(**fields):
    return draw(*A, **{"request": chat("q"), "reply": {"content": "xy"}} | fields)


def b(**fields):
    return draw(*B, **{"request": chat("q", "xy", "r"), "reply": {"content": "z"}} | fields)
