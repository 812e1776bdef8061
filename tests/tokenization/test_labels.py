"""Templates that once gave wrong labels, or none."""

import json
import tracemalloc

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.conversations import TOOLS, call, result, says, system
from tests.support.draws import draw, trained_ids
from tests.support.judge import SPECIAL, byte_vocabulary
from tests.support.toy import user
from tests.support.toy_tokenizer import a, b, chat_model
from tests.support.vocabularies import template as trl_template
from tokentape import TokenFlag
from tokentape.tokenization import records as building
from tokentape.tokenization.attribution.labels import TokenLabels
from tokentape.tokenization.composer import tokenize_messages
from tokentape.tokenization.records import build_records
from tokentape.tokenization.templates.catalog import Tokenizers
from tokentape.tokenization.templates.chat_model import ChatModel
from tokentape.tokenization.templates.encoder import Encoder
from tokentape.tokenization.templates.vocabulary import Vocabulary

OPENS = "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
CALLS = "{% for c in m.tool_calls or [] %}CALL{% endfor %}"
CHAT = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<e>{% endfor %}" + OPENS
ROUND = [user("Go"), says("", None, call(1, "f", city="Oslo")), result(1, "f", "Rain")]


def model_of(template):
    return ChatModel(Vocabulary(byte_vocabulary(template)), SPECIAL, {"default": template})


def text_of(model, ids):
    return model.vocabulary.tokenizer.decode(ids.tolist(), False)


def labelled(model, record, kind):
    spans = (span for span in record.spans if span.kind == kind)
    return [text_of(model, record.token_ids[span.start : span.end]) for span in spans]


def plain_record(model, messages, **request):
    return tokenize_messages({"messages": messages, **request}, {}, Tokenizers(model), model="m")


def as_transformers_has_it(template, messages):
    return render_jinja_template([messages], chat_template=template, **SPECIAL)[0][0]


def two_turns_without_a_tag_before_a_reply():
    model = model_of(
        "{% for m in messages %}{{ m.content }}{{ ':' if m.role == 'user' else '<e>' }}{% endfor %}"
    )
    encode = model.vocabulary.ids_of
    first = draw(
        encode("One:"), encode("A<e>"), request={"messages": [user("One")]}, reply=says("A")
    )
    request = {"messages": [user("One"), says("A"), user("Two")]}
    second = draw(encode("One:A<e>Two:"), encode("B<e>"), request=request, reply=says("B"))
    return model, build_records([first, second], Tokenizers(model))[0]


def test_a_body_that_no_added_token_follows_keeps_its_label_before_sampled_ids():
    model, record = two_turns_without_a_tag_before_a_reply()

    assert labelled(model, record, "user") == ["One", "Two"]


def test_a_record_that_has_lost_a_body_is_refused(monkeypatch):
    def losing(encoder, turn):
        encoder.splice(encoder.opening(turn), turn.header_end)

    monkeypatch.setattr(Encoder, "open", losing)

    _, record = two_turns_without_a_tag_before_a_reply()

    assert (record.attribution_failure, record.spans) == ("labels_unproved", [])


def test_a_record_whose_turn_has_swallowed_a_body_is_refused(monkeypatch):
    label = TokenLabels._label_turn
    monkeypatch.setattr(TokenLabels, "_label_turn", lambda self, _, *rest: label(self, 0, *rest))

    (record,) = build_records([a(), b()], Tokenizers(chat_model()))

    assert record.attribution_failure == "labels_unproved"


@pytest.mark.parametrize(
    ("template", "turn", "stop"),
    [
        (CHAT.replace("<e>", "<c>{{ m.role }}<p><e>"), "Yo<c>assistant<p><e>", "<e>"),
        (CHAT.replace("<e>", "<c><e>\n"), "Yo<c><e>", "<e>"),
        (CHAT.replace(OPENS, "<s>assistant\n{# always #}"), "Yo<e>", "<e>"),
        (
            CHAT.replace(OPENS, "<s>assistant\n{# always #}").replace("<e>", "<c><e>"),
            "Yo<c><e>",
            "<e>",
        ),
    ],
)
def test_a_turn_runs_to_its_last_closing_tag_and_no_further(template, turn, stop):
    model = model_of(template)

    record = plain_record(model, [user("Hi"), says("Yo"), user("Again"), says("Yo")])

    assert labelled(model, record, "text") == [turn] * 2
    assert text_of(model, record.token_ids[record.flags & TokenFlag.STOP.value > 0]) == stop * 2


def test_a_call_that_ends_otherwise_than_a_text_keeps_its_ending():
    calling = "<c>{{ m.tool_calls[0].function.arguments.values() | join }})</c>"
    model = model_of(
        CHAT.replace(
            "{{ m.content }}<e>",
            f"{{% if m.tool_calls %}}{calling}{{% else %}}{{{{ m.content }}}}<e>{{% endif %}}",
        )
    )

    record = plain_record(model, [*ROUND, says("Wet")])

    assert labelled(model, record, "tool_call") == ["<c>Oslo)</c>"]


def test_a_turn_never_holds_another_roles_header():
    scripted = "{{ '<s>assistant\\nOK<e><s>user\\nBegin<e>' if m.role == 'system' }}"
    model = model_of(CHAT.replace("<e>", "<e>" + scripted))
    messages = [system("Be brief"), says("Yo")]
    served = as_transformers_has_it(model.templates["default"], messages)
    request = {"messages": messages, "add_generation_prompt": False}

    (record,) = build_records(
        [draw(model.vocabulary.ids_of(served), [1], request=request)], Tokenizers(model)
    )

    assert record.attribution_failure == "ambiguous_boundary"


def test_a_template_may_need_tools():
    model = model_of("{% for tool in tools %}{{ tool.function.name }}{% endfor %}" + CHAT)

    record = plain_record(model, [user("Hi"), says("Yo")], tools=TOOLS[:1])

    assert labelled(model, record, "tool_schema") == ["get_weather"]


@pytest.mark.parametrize(
    ("printed", "body"),
    [
        ("m.content | indent(2)", ["a<b\n", "c"]),
        ("'[%s]' % m.content", ["a<b\nc"]),
        ("'%s: %s' | format(m.role, m.content)", ["a<b\nc"]),
        ("'[{}]'.format(m.content)", ["a<b\nc"]),
        ("m.content | e", ["a&lt;b\nc"]),
        ("'\"' + m.content | safe + '&'", ["a<b\nc"]),
        ("'\"' ~ m.content | safe ~ '&'", ["a<b\nc"]),
        ("'[' | safe + m.content", ["a&lt;b\nc"]),
    ],
)
def test_filters_give_what_they_give_in_transformers(printed, body):
    template = CHAT.replace("m.content", printed)
    model, messages = model_of(template), [user("a<b\nc"), says("Yo")]

    record = plain_record(model, messages)

    assert text_of(model, record.token_ids) == as_transformers_has_it(template, messages)
    assert labelled(model, record, "user") == body


@pytest.mark.parametrize(
    ("engine", "written"),
    [
        (
            "vllm",
            '{"id": "call00001", "function": {"arguments": A, "name": "f"}, "type": "function"}',
        ),
        (
            "sglang",
            '{"id": "call00001", "index": null, "type": "function", '
            '"function": {"name": "f", "arguments": A}}',
        ),
    ],
)
def test_a_calls_keys_are_in_the_order_of_the_engines_request_model(engine, written):
    model = model_of(CHAT.replace("<e>", CALLS.replace("CALL", "{{ c | tojson }}") + "<e>"))

    rendering = model.renderer(engine).render({"messages": ROUND})

    assert written.replace("A", '{"city": "Oslo"}') in rendering.text


@pytest.mark.parametrize(
    ("of_object", "written"),
    [
        ("city={{ c.function.arguments.city }}", "city=Oslo"),
        ("{{ c.function.arguments | tojson }}", '{"city":"Oslo"}'),
    ],
)
def test_arguments_stay_text_only_where_the_template_writes_json(of_object, written):
    either = "{% if c.function.arguments is string %}{{ c.function.arguments }}{% else %}"
    model = model_of(
        CHAT.replace("<e>", CALLS.replace("CALL", either + of_object + "{% endif %}") + "<e>")
    )
    calling = says("", None, call(1, "f"))
    calling["tool_calls"][0]["function"]["arguments"] = json.dumps(
        {"city": "Oslo"}, separators=",:"
    )

    assert labelled(model, plain_record(model, [user("Go"), calling]), "tool_call") == [
        f"{written}<e>"
    ]


def test_gemma_4_writes_a_call_in_its_own_syntax():
    model = model_of(trl_template("gemma4_v4"))

    (written,) = labelled(model, plain_record(model, ROUND[:2]), "tool_call")

    assert 'call:f{city:<|"|>Oslo<|"|>}' in written


def test_system_text_that_is_printed_as_a_list_of_parts_is_labelled():
    model = model_of(trl_template("gemma4_v2"))
    parts = [{"type": "text", "text": text} for text in ("text", "It's\nshort")]

    record = plain_record(model, [system(parts), user("Hi"), says("Yo")])

    assert labelled(model, record, "system") == ["text", "It's\\nshort"]


def failing(*_, **__):
    raise IndexError("A fault of ours.")


def test_a_fault_in_labelling_costs_no_exact_record(monkeypatch, caplog):
    monkeypatch.setattr(TokenLabels, "spans", failing)
    exchanges = [a(), b()]

    (record,), (bare,) = (
        build_records(exchanges, Tokenizers(chat_model())),
        build_records(exchanges),
    )

    assert (record.attribution_failure, record.spans) == ("internal_error", [])
    assert record.flags.tolist() == bare.flags.tolist()
    assert trained_ids(record) == [20, 21, 2, 22, 2]
    assert "A fault of ours." in caplog.text


def test_a_fault_in_rendering_a_call_without_ids_costs_no_exact_record(monkeypatch, caplog):
    monkeypatch.setattr(building, "tokenize_messages", failing)
    inexact = b(generation={"prompt_token_ids": None, "token_ids": None})

    (record,) = build_records([a(), inexact], Tokenizers(chat_model()))

    assert trained_ids(record) == [20, 21, 2]
    assert "A fault of ours." in caplog.text


def test_the_messages_that_a_renderer_keeps_take_about_the_memory_that_it_counts():
    renderer = model_of(CHAT).renderer("vllm")
    messages = [{"role": "user", "content": f"Ticket {n}"} for n in range(500)]
    renderer._unmarked(ROUND)

    tracemalloc.start()
    renderer._unmarked(messages)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert held < 2 * renderer._messages.currsize


def as_sglang_renders(encoder, messages, **request):
    model = ChatModel(Vocabulary(byte_vocabulary("")), {}, {}, encoder)
    return model.renderer("sglang").render({"messages": messages, **request}).text


@pytest.mark.parametrize("encoder", ["deepseek_v32", "deepseek_v4"])
@pytest.mark.parametrize(
    ("arguments", "tag"),
    [({}, "</think>"), ({"enable_thinking": True}, "</think>"), ({"thinking": True}, "<think>")],
)
def test_sglang_lets_deepseek_think_only_when_asked(encoder, arguments, tag):
    assert as_sglang_renders(encoder, [user("Hi")], chat_template_kwargs=arguments).endswith(tag)


@pytest.mark.parametrize(
    ("encoder", "role"),
    [("deepseek_v32", "system"), ("deepseek_v4", "system"), ("deepseek_v4", "developer")],
)
def test_sglang_puts_deepseeks_tools_after_the_system_text(encoder, role):
    text = as_sglang_renders(encoder, [{"role": role, "content": "Brief"}, user("Hi")], tools=TOOLS)

    assert text.partition(">")[2].startswith("Brief\n\n## Tools")
    assert text.count("## Tools") == 1


def test_sglang_gives_deepseek_v4_three_fields_of_each_tool():
    tools = [{"type": "function", "function": {"strict": False, "name": "f"}}]

    text = as_sglang_renders("deepseek_v4", [user("Hi")], tools=tools)

    assert '\n{"name": "f", "description": "", "parameters": {}}\n' in text
