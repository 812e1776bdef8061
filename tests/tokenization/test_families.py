"""Real vocabularies and templates."""

import copy
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.conversations import CONVERSATIONS, says
from tests.support.draws import draw
from tests.support.rollouts import TEXT, WITH_TOOLS, rollout, sampled_text
from tests.support.toy import user
from tests.support.vocabularies import FAMILIES, STOCK, chat_model, tokenizer
from tokentape import ChatHistory, TokenFlag, Trajectory
from tokentape.tokenization.composer import tokenize_messages
from tokentape.tokenization.records import build_records
from tokentape.tokenization.templates.catalog import Tokenizers

CONTENT, SAMPLED = TokenFlag.CONTENT.value, TokenFlag.SAMPLED.value
ROLLOUTS = pytest.mark.parametrize("messages", [TEXT, WITH_TOOLS], ids=["text", "tools"])


@pytest.fixture(params=FAMILIES, scope="module")
def family(request):
    return request.param


def build(family, exchanges):
    return build_records(exchanges, Tokenizers(chat_model(family)))


def bodies(family, record, *kinds):
    decode, ids = tokenizer(family).decode, record.token_ids
    spans = [span for span in record.spans if span.kind in kinds]
    return [(s.message_index, decode(ids[s.start : s.end]).strip()) for s in spans]


@ROLLOUTS
def test_a_rollout_under_the_stock_template_is_attributed(family, messages):
    records = build(family, rollout(family, messages))

    assert [record.attribution_failure for record in records] == [None] * len(records)
    assert bodies(family, records[-1], "system", "user", "tool_result") == [
        (at, message["content"])
        for at, message in enumerate(messages)
        if message["role"] != "assistant"
    ]
    for record in records:
        assert (record.flags[record.flags & SAMPLED > 0] & CONTENT).all()
        assert [span.start for span in record.spans[1:]] == [s.end for s in record.spans[:-1]]
        assert record.spans[-1].end == len(record.token_ids)


@ROLLOUTS
def test_the_default_template_keeps_a_rollout_in_one_record(family, messages):
    (record,) = build(family, rollout(family, messages, history={}))

    replies = [(at, m) for at, m in enumerate(messages) if m["role"] == "assistant"]
    turns = dict.fromkeys(dict(replies), "")
    for span in (span for span in record.spans if span.message_index in turns):
        text = tokenizer(family).decode(record.token_ids[span.start : span.end])
        turns[span.message_index] += text
        reply = messages[span.message_index]
        wanted = {"reasoning": reply["reasoning_content"], "text": reply["content"]}
        assert wanted.get(span.kind, "Paris") in text
    assert record.content_attribution_complete
    assert turns == {at: sampled_text(family, reply) for at, reply in replies}


@pytest.mark.parametrize(
    "option", [{"preserve_thinking": False}, {"clear_thinking": True}, {"drop_thinking": True}]
)
@ROLLOUTS
def test_each_removal_option_drops_earlier_reasoning(family, messages, option):
    last = rollout(family, messages, history=option)[-1].generations[0]

    prompt = tokenizer(family).decode(last.prompt_token_ids)

    assert messages[-3]["content"] in prompt
    assert messages[-3]["reasoning_content"] not in prompt


@pytest.mark.parametrize(
    "reply", [says("  Hi \n", "Greet  "), says("A </think> tag", "Greet"), says("Hi", "")]
)
def test_whitespace_tags_and_empty_reasoning_survive_the_next_turn(family, reply):
    if family == "gpt-oss" and not reply["reasoning_content"]:
        reply = says("Hi", " ")  # Harmony leaves out the whole message if it has no text.

    first, second = rollout(family, [user("Hello"), reply, *TEXT[-2:]], history={})

    (one,), (two,), decode = first.generations, second.generations, tokenizer(family).decode
    earlier = decode(one.prompt_token_ids) + decode(one.token_ids)
    assert decode(two.prompt_token_ids).startswith(earlier)


def test_every_varied_conversation_is_attributed_as_a_plain_list(family):
    for request in CONVERSATIONS.values():
        record = tokenize_messages(request, {}, Tokenizers(chat_model(family)), model=None)
        ids = tokenizer(family).apply_chat_template(
            request["messages"], request.get("tools"), return_dict=False
        )

        assert record.content_attribution_complete
        assert not (record.flags & (TokenFlag.EXACT | TokenFlag.SAMPLED).value).any()
        assert tokenizer(family).decode(ids[len(record.token_ids) :]) in ("", "\n")
        assert record.token_ids.tolist() == ids[: len(record.token_ids)]


@pytest.fixture(scope="module")
def exchanges(family):
    return rollout(family, WITH_TOOLS)


@given(data=st.data())
def test_changing_any_one_prompt_id_turns_attribution_off(family, exchanges, data):
    changed = copy.deepcopy(exchanges)
    exchange = data.draw(st.sampled_from(changed))
    prompt = exchange.generations[0].prompt_token_ids
    # Counted from the end, where the conversation is: small numbers are drawn most often.
    at = -data.draw(st.integers(1, len(prompt)))
    others = st.sampled_from(prompt.tolist()) | st.integers(0, 300_000)
    prompt[at] = data.draw(others.filter(lambda n: n != prompt[at]))

    records = build(family, changed)

    holding = [r for r in records if exchange.id in [g.exchange_id for g in r.generations]]
    assert holding
    for record in holding:
        assert record.attribution_failure == "prompt_mismatch"
        assert not (record.flags & CONTENT).any()


def test_the_headers_of_either_harmony_package_are_attributed():
    older = rollout("gpt-oss", WITH_TOOLS, history=STOCK | {"recipient_first": True})[-1]

    assert build("gpt-oss", [older])[0].content_attribution_complete


def test_a_token_across_the_header_and_the_body_is_content():
    request = {"messages": [user("\nhi")]}
    ids = tokenizer("qwen3").encode("<|im_start|>user\n\nhi<|im_end|>\n<|im_start|>assistant\n")

    (record,) = build("qwen3", [draw(ids, ids[4:5], request=request)])

    assert tokenizer("qwen3").batch_decode([[n] for n in ids[1:4]]) == ["user", "\n\n", "hi"]
    assert (record.flags[1:4] & CONTENT > 0).tolist() == [False, True, True]


def test_an_empty_think_block_that_the_prompt_holds_is_scaffold():
    request = {"messages": [user("hi")], "chat_template_kwargs": {"enable_thinking": False}}
    prompt = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    encode = tokenizer("qwen3").encode

    (record,) = build("qwen3", [draw(encode(prompt), encode("Yo<|im_end|>"), request=request)])

    content = record.token_ids[record.flags & CONTENT > 0]
    assert tokenizer("qwen3").decode(content) == "hiYo<|im_end|>"


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.6"])
@pytest.mark.parametrize("reasoning", ["\n", "\nHm\n"])
def test_a_newline_sampled_after_the_prompts_own_is_kept(family, reasoning):
    apply = partial(tokenizer(family).apply_chat_template, tokenize=False)
    messages = [user("Hi"), says("Hello", reasoning), user("Bye")]

    record = ChatHistory(messages).tokenize(model="m", tokenizer=chat_model(family))

    prompt = apply(messages[:1], add_generation_prompt=True)
    assert apply(messages).startswith(f"{prompt}{reasoning}</think>\n\nHello<|im_end|>")
    assert record.content_attribution_complete


def test_earlier_reasoning_is_found_once_thinking_is_turned_off():
    messages = [user("Hi"), says("Hello", "\nHm\n"), user("Bye"), says("Bye")]
    history = ChatHistory(messages, chat_template_kwargs={"enable_thinking": False})

    record = history.tokenize(model="m", tokenizer=chat_model("qwen3"))

    emitted = tokenizer("qwen3").decode(record.token_ids[record.mask(TokenFlag.ASSISTANT) == 1])
    assert emitted.endswith("Hm\n</think>\n\nHello<|im_end|>Bye<|im_end|>")


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "deepseek-v4"])
def test_an_edited_history_keeps_each_reply_in_the_mode_that_it_was_sampled_in(name):
    (first,) = rollout(name, [user("Hi"), says("Hello", "Hm")])
    history = Trajectory([first]).history()
    history.chat_template_kwargs = {"enable_thinking": False}

    record = history.tokenize(tokenizer=chat_model(name))

    (drawn,) = first.generations
    assert record.edited
    ending = [*drawn.prompt_token_ids[-4:], *drawn.token_ids]
    assert record.token_ids[-len(ending) :].tolist() == ending


def test_an_answer_of_only_whitespace_and_a_tag_is_attributed():
    history = ChatHistory([user("Hi"), says("\n\n<tool_call>", "Hm")])

    assert history.tokenize(model="m", tokenizer=chat_model("qwen3")).content_mask().any()
