"""A record is the same whether it was proved by its own rendering or by a later one's."""

from itertools import permutations

import pytest

from tests.support.conversations import says
from tests.support.draws import draw
from tests.support.rollouts import TEXT, WITH_TOOLS, rollout
from tests.support.toy import user
from tests.support.toy_tokenizer import WORDS, a, b, chat, chat_model, prompt_ids
from tests.support.vocabularies import FAMILIES
from tests.support.vocabularies import chat_model as real_model
from tokentape.model import jsonio
from tokentape.tokenization.records import build_records
from tokentape.tokenization.templates.catalog import Tokenizers
from tokentape.tokenization.templates.renderer import Renderer


def in_json(records):
    return [jsonio.dumps(record.to_json()) for record in records]


def each_alone(exchanges, tokenizers):
    for at, record in enumerate(build_records(exchanges)):
        yield build_records(exchanges, tokenizers, wanted={record.id})[at]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("start", [TEXT, WITH_TOOLS], ids=["text", "tools"])
def test_a_rollout_with_retries_has_the_same_records_either_way(family, start):
    messages = [*start, user(""), says("Again", "Hm"), user("More\n"), says("Again", "Hm")]
    early, late = ([*start[:at], says("Other", "Else")] for at in (2, len(start) - 1))
    # The second of these holds replies that no call has given yet.
    exchanges = [rollout(family, early)[-1], rollout(family, late)[-1], *rollout(family, messages)]
    exchanges += [rollout(family, late)[-1], rollout(family, [*messages, *TEXT[-2:]])[-1]]
    tokenizers = Tokenizers(real_model(family))

    records = build_records(exchanges, tokenizers)

    assert all(record.content_attribution_complete for record in records)
    assert in_json(records) == in_json(each_alone(exchanges, tokenizers))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rollout_that_splits_on_every_turn_is_rendered_once(family, monkeypatch):
    exchanges = rollout(family, [m for n in "abcdef" for m in (user(n), says(n, "Hm"))])
    render, rendered = Renderer.render, []
    monkeypatch.setattr(Renderer, "render", lambda *a, **k: rendered.append(1) or render(*a, **k))

    records = build_records(exchanges, Tokenizers(real_model(family)))

    assert [record.content_attribution_complete for record in records] == [True] * 6
    assert len(rendered) == 1


def test_equal_ids_under_other_messages_borrow_no_proof():
    reasoned = {"reply": {"reasoning": "m", "content": "xy"}}
    first = a(request=chat("s"), **reasoned)
    first.generations[0].token_ids[0] = 7

    records = build_records([first, b()], Tokenizers(chat_model()))

    assert [record.attribution_failure for record in records] == ["prompt_mismatch", None]


@pytest.mark.parametrize("order", list(permutations(range(4))))
def test_a_record_does_not_depend_on_whether_its_proof_came_from_a_later_call(order):
    texts = ["q", "x", "r", "y", "s", "z", "t", "w"]
    exchanges = []
    for turn in order:
        request, answer = chat(*texts[: 2 * turn + 1]), texts[2 * turn + 1]
        sampled, reply = [7, 30, 8, WORDS[answer], 2], {"reasoning": "m", "content": answer}
        exchanges.append(draw(prompt_ids(request), sampled, request=request, reply=reply))
    tokenizers = Tokenizers(chat_model())

    assert in_json(build_records(exchanges, tokenizers)) == in_json(
        each_alone(exchanges, tokenizers)
    )
