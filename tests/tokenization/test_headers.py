"""Templates whose generation prompt and old turns spell the role header differently."""

import itertools

import pytest

from tests.support.conversations import TOOLS, call, result, says
from tests.support.draws import draw, trained_ids
from tests.support.generated import Engine, without_ids
from tests.support.toy import user
from tests.support.vocabularies import chat_model, trl_templates, vllm_templates
from tokentape import TokenFlag
from tokentape.model.record import imitation_mask
from tokentape.tokenization.composer import tokenize_messages
from tokentape.tokenization.failures import AttributionError
from tokentape.tokenization.records import build_records
from tokentape.tokenization.templates.catalog import Tokenizers

ANSWER, LAST = "QzT1zQ", "QzT3zQ"
ASKED = [user("QzU0zQ")]
AFTER_TOOL = [*ASKED, says("", None, call(1, "f", city="QzA4zQ")), result(1, "f", "QzO5zQ")]
SYSTEM = [{"role": "system", "content": "QzS6zQ"}]
DEEPSEEK_END = "<｜end▁of▁sentence｜>"


def published(name):
    paths = [*trl_templates(), *vllm_templates()]
    return next(path for path in paths if path.stem.endswith(name)).read_text()


def toy(turn, prompt):
    body = "{{ m.content }}"
    return f"{{% for m in messages %}}{turn.replace('BODY', body)}{{% endfor %}}" + (
        f"{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )


def old_turns(engine, lead):
    """Return the turn of `ANSWER` in a served prompt, in a plain list and in an SFT loss."""
    tokenizers, settings = Tokenizers(engine.model), {"tools": TOOLS} if lead is AFTER_TOOL else {}
    request = settings | {"messages": [*lead, says(ANSWER), user("QzU2zQ")]}
    first = engine.answer(settings | {"messages": lead}, says(ANSWER), {})
    second = engine.answer(request, says(LAST), {})
    (prompted,) = build_records([second], tokenizers)
    (composed,) = build_records([without_ids(first), without_ids(second)], tokenizers)
    turns = [
        [n for s in r.spans if s.message_index == len(lead) for n in r.token_ids[s.start : s.end]]
        for r in (prompted, tokenize_messages(request, {}, tokenizers, model="m"))
    ]
    end = composed.generations[0].end
    turns.append(composed.token_ids[:end][imitation_mask(composed)[:end] == 1])
    return [engine.tokenizer.decode(list(ids), False) for ids in turns]


@pytest.mark.parametrize(
    ("name", "lead", "turn"),
    [
        ("llama4_json", ASKED, f"{ANSWER}\n<|eot|>"),
        ("llama4_json", AFTER_TOOL, f"{ANSWER}\n<|eot|>"),
        ("deepseekv31", ASKED, f"      {ANSWER}{DEEPSEEK_END}"),
        ("template_deepseekv3", AFTER_TOOL, f"{ANSWER}{DEEPSEEK_END}"),
        ("hermes", AFTER_TOOL, f"{ANSWER}<|im_end|>"),
        ("diffusion_gemma", AFTER_TOOL, f"{ANSWER}<turn|>"),
        ("alpaca", ASKED, ANSWER),
        ("inkbot", ASKED, ANSWER),
    ],
)
def test_a_turn_holds_no_header(name, lead, turn):
    assert old_turns(Engine(published(name), preserves=False), lead) == [turn] * 3


def served(engine, messages):
    request = {"messages": messages}
    prompt, output = (engine.tokenizer.encode(t).ids for t in (engine.render(request), "B<eos>"))
    return draw(prompt, output, request=request, reply=says("B"))


def content_of(engine, messages):
    """Return the served prompt's content without white space, or else why it has none."""
    (record,) = build_records([served(engine, messages)], Tokenizers(engine.model))
    if record.attribution_failure:
        return record.attribution_failure
    ids = record.token_ids[record.flags & TokenFlag.CONTENT.value > 0].tolist()
    return "".join(engine.tokenizer.decode(ids, False).split()).removesuffix("B<eos>")


@pytest.mark.parametrize(("lead", "body"), [(SYSTEM, "QzS6zQ"), ([], "")])
@pytest.mark.parametrize("name", ["alpaca", "inkbot"])
def test_a_greeting_holds_nothing_of_the_preamble(name, lead, body):
    engine = Engine(published(name), preserves=False)

    assert content_of(engine, [*lead, says(ANSWER), *ASKED]) == f"{body}{ANSWER}QzU0zQ"


@pytest.mark.parametrize("header", ["<#ROLE#>", "<s>ROLE\n", "### ROLE:\n", "<h>ROLE</h>\n\n"])
@pytest.mark.parametrize("end", ["<eos>", ""])
def test_no_spacing_of_a_header_makes_it_content(header, end):
    spaces = itertools.product(["", "\n"], ["", "\n", " "], [header, header.rstrip()])
    for (before_old, before_asked, old), prefill in itertools.product(spaces, ["", "<think>\n"]):
        turn = f"{{{{ {before_old!r} }}}}{old.replace('ROLE', '{{ m.role }}')}BODY{end}"
        turn += "{{ '<chat>' if m.role == 'system' }}"
        prompt = before_asked + header.replace("ROLE", "assistant") + prefill
        engine = Engine(toy(turn, f"{{{{ {prompt!r} }}}}"), preserves=False)

        for lead in (ASKED, SYSTEM):
            expected = f"{lead[0]['content']}{ANSWER}{end}QzU0zQ"
            assert content_of(engine, [*lead, says(ANSWER), *ASKED]) == expected, (turn, prompt)


def test_a_greeting_under_a_header_of_its_own_fails_attribution():
    turn = "{{ ' ' }}<#{{ 'greeter' if loop.first and m.role == 'assistant' else m.role }}#>BODY"
    engine = Engine(toy(turn, "<#assistant#>"), preserves=False)

    assert content_of(engine, [*ASKED, says(ANSWER), *ASKED]) == f"QzU0zQ{ANSWER}QzU0zQ"
    assert content_of(engine, [says(ANSWER), *ASKED]) == "ambiguous_boundary"


def test_a_header_ends_where_the_prompt_thinks_and_an_old_turn_does_not():
    turn = "<|{{ m.role }}|>{{ '</think>' if m.role == 'assistant' }}BODY<eos>"
    engine = Engine(toy(turn, " <|assistant|><think>"), preserves=False)

    assert old_turns(engine, ASKED) == [f"</think>{ANSWER}<eos>"] * 3


def test_a_header_that_the_prompt_words_otherwise_fails_attribution():
    engine = Engine(toy("<s>{{ m.role }}: BODY<eos>", "<s>bot: "), preserves=False)
    request, tokenizers = {"messages": [*ASKED, says(ANSWER), *ASKED]}, Tokenizers(engine.model)
    asked = served(engine, request["messages"])

    (record,) = build_records([asked], tokenizers)

    assert record.attribution_failure == "ambiguous_boundary"
    assert trained_ids(record) == asked.generations[0].token_ids.tolist()
    assert not (record.flags & TokenFlag.CONTENT.value).any()
    assert build_records([without_ids(asked)], tokenizers) == []
    with pytest.raises(AttributionError, match="header of message 1"):
        tokenize_messages(request, {}, tokenizers, model="m")


def test_a_header_that_no_prompt_spells_so_is_not_cut_from_its_reply():
    model, template = chat_model("qwen3"), toy("{{ m.role }}: BODY<|im_end|>", " assistant: ")
    asked = without_ids(draw([1], [2], request={"messages": ASKED}, reply=says("Hello")))

    (record,) = build_records([asked], Tokenizers(model, chat_template=template))

    trained = record.token_ids[imitation_mask(record) == 1].tolist()
    assert model.vocabulary.pieces(trained) == [b" Hello", b"<|im_end|>"]
