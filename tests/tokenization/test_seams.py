"""Seams in the families that the lab cannot serve, on their real vocabularies and templates."""

from contextlib import suppress

import jinja2
import numpy as np
import pytest

from tests.support import toy_tokenizer
from tests.support.conversations import TOOLS, call, result, says, system
from tests.support.judge import SPECIAL, TAG, byte_vocabulary, prepared, reference
from tests.support.rollouts import WITH_TOOLS, rollout
from tests.support.toy import user
from tests.support.vocabularies import FAMILIES, chat_model, template, trl_templates
from tokentape.engines.continuation import Miss
from tokentape.preserve.notes import MissError
from tokentape.preserve.seams import Seams
from tokentape.tokenization.records import build_records
from tokentape.tokenization.templates.catalog import Tokenizers
from tokentape.tokenization.templates.chat_model import ChatModel
from tokentape.tokenization.templates.patches import PRESERVING
from tokentape.tokenization.templates.vocabulary import Vocabulary

_QWEN = (
    "\n<|im_start|>user\n<tool_response>\nSunny\n</tool_response><|im_end|>\n<|im_start|>assistant\n",
    "\n<|im_start|>user\nThanks<|im_end|>\n<|im_start|>assistant\n",
)
# What follows the call in WITH_TOOLS, and what follows the answer.
TAILS = {
    "qwen3": _QWEN,
    "qwen3.5": tuple(f"{tail}<think>\n" for tail in _QWEN),
    "qwen3.6": tuple(f"{tail}<think>\n" for tail in _QWEN),
    "gpt-oss": (
        "<|start|>functions.get_weather<|channel|>commentary to=assistant<|message|>Sunny<|end|>"
        "<|start|>assistant",
        "<|start|>user<|message|>Thanks<|end|><|start|>assistant",
    ),
    "deepseek-v4": (
        "<｜User｜><tool_result>Sunny</tool_result><｜Assistant｜><think>",
        "<｜User｜>Thanks<｜Assistant｜><think>",
    ),
}
EDITED = {
    "qwen3": "<think>\nReport\n</think>\n\nIt rains<|im_end|>",
    "qwen3.5": "Report\n</think>\n\nIt rains<|im_end|>",
    "qwen3.6": "Report\n</think>\n\nIt rains<|im_end|>",
    "gpt-oss": "<|channel|>analysis<|message|>Report<|end|>"
    "<|start|>assistant<|channel|>final<|message|>It rains<|end|>",
    "deepseek-v4": "Report</think>It rains<｜end▁of▁sentence｜>",
}


def text_of(model, ids):
    return model.vocabulary.tokenizer.decode(list(ids), skip_special_tokens=False)


def go_on(earlier, later, found):
    (before,), (after,) = earlier.generations, later.generations
    parts = [before.prompt_token_ids, before.token_ids[: found.kept], found.ids]
    after.prompt_token_ids = np.concatenate(parts)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rollout_becomes_one_attributed_record(family):
    model, exchanges = chat_model(family), rollout(family, WITH_TOOLS)
    seams = Seams(model, "vllm", {})

    for earlier, later, tail in zip(exchanges, exchanges[1:], TAILS[family], strict=False):
        output, at = earlier.generations[0].token_ids, len(earlier.request["messages"])
        found = seams.after_reply(later.request, at, output)
        assert (found.kept, text_of(model, found.ids)) == (len(output), tail)
        assert (
            found.ids.tolist() == later.generations[0].prompt_token_ids[-len(found.ids) :].tolist()
        )
        go_on(earlier, later, found)

    (record,) = build_records(exchanges, Tokenizers(model))
    assert record.content_attribution_complete
    assert record.loss_mask.sum() == sum(len(e.generations[0].token_ids) for e in exchanges)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_edited_answer_follows_the_sampled_reasoning(family):
    messages = [user("Weather"), says("It is sunny", "Report"), user("Thanks"), says("Bye", "Part")]
    model, first = chat_model(family), rollout(family, messages)[0]
    _, second = rollout(family, [messages[0], says("It rains", "Report"), *messages[2:]])
    output = first.generations[0].token_ids

    found = Seams(model, "vllm", {}).after_reasoning(second.request, 1, output, "Report")

    assert text_of(model, [*output[: found.kept], *found.ids]) == EDITED[family] + TAILS[family][1]
    go_on(first, second, found)
    records = build_records([first, second], Tokenizers(model))
    assert [record.content_attribution_complete for record in records] == [True, True]


@pytest.mark.parametrize("with_call", [False, True])
@pytest.mark.parametrize("text", ["\n\nIt rains", "\n  It rains", " It rains", "\n\n"])
def test_an_edit_keeps_its_indent_and_doubles_no_blank_line(text, with_call):
    """vLLM hands the agent the blank line that follows the reasoning."""
    calls = [call(1, "get_weather", city="Rome")] * with_call
    rest = [result(1, "get_weather", "Wet")] * with_call + [user("Thanks"), says("Bye", "Part")]
    model = chat_model("qwen3")
    first, _ = rollout("qwen3", [user("Weather"), says("It is sunny", "Report", *calls), *rest])
    _, second = rollout("qwen3", [user("Weather"), says(text, "Report", *calls), *rest])
    output = first.generations[0].token_ids

    found = Seams(model, "vllm", {}).after_reasoning(second.request, 1, output, "Report")

    turn = text_of(model, [*output[: found.kept], *found.ids])
    assert turn.partition("</think>\n\n")[2].partition("<")[0].rstrip("\n") == text.lstrip("\n")
    go_on(first, second, found)
    records = build_records([first, second], Tokenizers(model))
    assert [record.content_attribution_complete for record in records] == [True, True]


def test_the_end_of_a_turn_is_not_taken_for_the_end_of_its_reasoning():
    model = chat_model("qwen3")
    output = model.vocabulary.encode("Hello there!<|im_end|>").ids
    request = {"messages": [user("Hi"), says("Edited", "Hello there!"), user("Go on")]}

    assert Seams(model, "vllm", {}).after_reasoning(request, 1, output, "Hello there!") is None


def test_harmony_takes_no_special_token_from_a_body():
    model = chat_model("gpt-oss")
    end, stop = (model.vocabulary.added[tag] for tag in ("<|end|>", "<|return|>"))
    request = {"messages": [user("Hi"), says("Hello"), user("<|end|><|return|>")]}

    ids = Seams(model, "vllm", {}).after_reply(request, 1, np.array([stop])).ids.tolist()

    assert (ids.count(end), ids.count(stop)) == (1, 0)


@pytest.mark.parametrize(
    ("length", "tail"),
    [
        (4, "\n\n<function_results>\n<result>Sunny</result>\n</function_results>\n\n<think>"),
        (6, "<｜User｜>Thanks<｜Assistant｜><think>"),
    ],
)
def test_the_format_of_deepseek_v32_on_the_vocabulary_of_v4(length, tail):
    v4 = chat_model("deepseek-v4")
    model = ChatModel(v4.vocabulary, v4.special_tokens, {}, "deepseek_v32")
    request = {"messages": WITH_TOOLS[:length], "tools": TOOLS}
    output = np.array([model.vocabulary.added["<｜end▁of▁sentence｜>"]])

    found = Seams(model, "vllm", {"thinking": True}).after_reply(request, length - 2, output)

    assert text_of(model, found.ids) == tail


def seams_for(source):
    vocabulary = Vocabulary(byte_vocabulary(source))
    model = ChatModel(vocabulary, SPECIAL, {"default": source})
    return model, Seams(model, "generic", PRESERVING)


def test_glm_goes_on_only_in_the_role_that_the_model_ended_with():
    model, seams = seams_for(template("glm4moe"))
    request = {"messages": [user("Hi"), says("Hello"), user("Bye")]}

    def after(tag):
        return seams.after_reply(request, 1, np.array([model.vocabulary.added[tag]]))

    assert text_of(model, after("<|user|>").ids) == "\nBye<|assistant|>"
    assert after("<|observation|>") is None


def test_a_template_that_counts_turns_is_given_them_all():
    counting = "{% if m.role == 'user' %}{{ loop.index }}{% endif %}{{ m.content }}"
    model = toy_tokenizer.chat_model(toy_tokenizer.TEMPLATE.replace("{{ m.content }}", counting))
    request = toy_tokenizer.chat("q", "x", "r", "y", "s")

    found = Seams(model, "vllm", {}).after_reply(request, 3, np.array([21, 2]))

    assert text_of(model, found.ids) == "<u>5s<a>"


SYSTEM_LAST = (
    "{% for m in messages if m.role != 'system' %}<{{ m.role[0] }}>"
    "{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}<e>"
    "{% endfor %}{{ '<a>' if add_generation_prompt }}"
)


@pytest.mark.parametrize(
    ("source", "messages"),
    [
        (SYSTEM_LAST, [system("Be brief"), user("Hi"), says("Hello"), user("Bye")]),
        (
            toy_tokenizer.TEMPLATE,
            [user("Hi"), says("Hello"), {"role": "developer", "content": "Hush"}, user("?")],
        ),
    ],
    ids=["old system text moves down", "new system text moves up"],
)
def test_text_that_the_template_moves_across_the_seam_is_neither_lost_nor_repeated(
    source, messages
):
    model = toy_tokenizer.chat_model(source)
    at = [message["role"] for message in messages].index("assistant")

    with pytest.raises(MissError, match="moves") as raised:
        Seams(model, "vllm", {}).after_reply({"messages": messages}, at, np.array([0]))

    assert raised.value.miss is Miss.NO_SEAM


def _round(number):
    asks = says("", "Look", call(number, "get_weather", city=f"Town{number}"))
    return [asks, result(number, "get_weather", f"Result{number}")]


_ROUNDS = [user("First"), *_round(1), says("One"), user("Second"), *_round(2)]
GOING_ON = {
    "user": {"messages": [user("First"), says("One"), user("Second"), says("Two"), user("Third")]},
    "tool": {"messages": [*_ROUNDS, *_round(3)], "tools": TOOLS},
    "user after tools": {"messages": [*_ROUNDS, says("Two"), user("Third")], "tools": TOOLS},
}


def seam_in(model, seams, request, stops):
    """Return the first of the tags that ends the last reply, and the text that follows it."""
    for stop in stops:
        output = np.array([model.vocabulary.added.get(stop, 0)])
        with suppress(MissError):
            if found := seams.after_reply(request, len(request["messages"]) - 2, output):
                return stop, text_of(model, found.ids)
    return None


def test_every_template_that_trl_ships_gets_the_seam_of_the_whole_rendering():
    """The oracle is transformers, given the whole conversation."""
    found, refused = 0, set()
    for path in trl_templates():
        source = path.read_text()
        model, seams = seams_for(source)
        for kind, request in GOING_ON.items():
            old, new = ("Town3", "Result3") if kind == "tool" else ("Two", "Third")
            request, whole = prepared(request, source) | {"add_generation_prompt": True}, ""
            with suppress(jinja2.TemplateError, TypeError):
                whole = reference(source, request)
            if old not in whole or new not in whole:
                continue  # This template has no tools.
            stops = TAG.findall(whole[whole.rindex(old) : whole.rindex(new)])
            if seam := seam_in(model, seams, request, dict.fromkeys(stops)):
                stop, tail = seam
                assert whole.endswith(stop + tail), (path.stem, kind)
                assert (new in tail, old in tail) == (True, False), (path.stem, kind)
                found += 1
            else:
                refused.add(path.stem)

    assert (found >= 270, refused) == (True, {"llava_next"})
