import json

import pytest

from tests.support import vocabularies
from tests.support.lab import WEATHER
from tests.support.servers import wait_until
from tests.support.token_engine import END, text_of
from tests.support.toy import user
from tests.support.upstream import Upstream
from tokentape.app.settings import ServerSettings
from tokentape.engines.sampling import GRAMMARS
from tokentape.token_route.grammars import _answer_format

HI = [user("Hi")]
AUDIO = {"type": "audio_url", "audio_url": {"url": "data:,"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
only_sglang = pytest.mark.parametrize("engine", ["sglang"], indirect=True)
only_vllm = pytest.mark.parametrize("engine", ["vllm"], indirect=True)


def refusal(reply, status=400):
    assert reply.status_code == status, reply.text
    return reply.json()["error"]["message"]


def test_what_the_route_cannot_honour_is_refused_by_name(engine, tape):
    own = "use_beam_search" if engine.owner == "vllm" else "return_hidden_states"
    cases = [
        ({"messages": [user([IMAGE])]}, "no placeholder for an image"),
        ({"messages": [user([AUDIO])]}, "audio_url"),
        ({"messages": [user([AUDIO])], "input_ids": [1]}, "other than text"),
        ({"input_ids": [1, -1]}, "token ids"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, "messages.0.role"),
        ({"messages": [user("Hi") | {"tools": [WEATHER]}]}, "tools in a message"),
        ({"tools": [{"type": "custom"}]}, "tools.0"),
        ({"tools": [WEATHER], "tool_choice": {"type": "allowed_tools"}}, "allowed_tools"),
        ({"tools": [WEATHER], "tool_choice": {"function": {"name": "other"}}}, "not among"),
        ({"tool_choice": "required"}, "not among"),
        ({"response_format": {"type": "yaml"}}, "yaml"),
        ({"response_format": {"type": "json_schema"}}, "schema"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"top_logprobs": 2}, "logprobs: true"),
        ({"separate_reasoning": False}, "separate_reasoning"),
        *(({name: True}, name) for name in ("echo", "truncate_prompt_tokens", own)),
        *(({name: value}, name) for name, value in {"n": 0, "stop": [1], "top_p": "x"}.items()),
    ]
    for fields, named in cases:
        assert named in refusal(tape.chat(**{"messages": HI} | fields)), fields
    assert "JSON object" in refusal(tape.post("/v1/chat/completions", content=b"[]"))
    assert engine.seen == []


def test_a_reply_may_fill_the_context_unless_it_has_a_limit(engine, tape):
    name = "max_tokens" if engine.owner == "vllm" else "max_new_tokens"

    tape.chat(HI)
    assert engine.sampling[name] == 4096 - len(engine.prompt)

    tape.chat(HI, max_tokens=5, max_completion_tokens="7")
    assert engine.sampling[name] == 7


@only_sglang
@pytest.mark.parametrize(
    "size",
    [" of 1000 tokens", ". This model's maximum context length is 1000 tokens on this server"],
    ids=["0.5", "1.0"],
)
def test_a_context_that_a_router_hides_is_learned_from_the_engines_refusal(
    engine, start_route, stream, size
):
    engine.context_length, answer = None, engine.answer

    def check(seen, reply):
        used, wanted = len(engine.prompt) + 8, engine.sampling["max_new_tokens"]
        message = (
            f"Requested token count exceeds the model's maximum context length{size}. You "
            f"requested a total of {used + wanted} tokens: {used} tokens from the input messages"
        )
        error = json.dumps({"error": {"message": message, "code": 400}}).encode()
        if used + wanted <= 1000:
            answer(seen, reply)
        else:
            reply.stream([error]) if stream else reply.send(error, 400)

    engine.answer = check
    tape = start_route()

    assert [tape.chat(HI, stream=stream).status_code for _ in range(2)] == [200, 200]
    assert (len(engine.seen), engine.sampling["max_new_tokens"]) == (3, 992 - len(engine.prompt))
    assert "exceeds" in refusal(tape.chat(HI, max_tokens=2000, stream=stream))


@only_sglang
def test_the_models_own_defaults_are_sent_and_recorded(engine, start_route, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for path in vocabularies.folder("qwen3").iterdir():
        (folder / path.name).symlink_to(path)
    config = {"do_sample": True, "temperature": 0.6, "top_k": 20}
    (folder / "generation_config.json").write_text(json.dumps(config))
    engine.base_model = str(folder)
    tape = start_route()

    reply = tape.chat(HI, temperature=1.0, seed=3)

    sent = [engine.sampling[name] for name in ("temperature", "top_k", "sampling_seed")]
    assert sent == [1.0, 20, 3]
    assert tape.exchanges(reply)[0]["sampling"] == {"temperature": 1.0, "top_k": 20, "seed": 3}


def test_the_engines_template_settings_are_those_of_the_flags(engine, start_route):
    tape = start_route(chat_template_kwargs='{"enable_thinking": false}')

    reply = tape.chat(HI, response_format=FORMAT)

    assert text_of(engine.prompt).endswith("<think>\n\n</think>\n\n")
    schema = engine.sampling.get("json_schema") or engine.sampling["structured_outputs"]["json"]
    assert json.loads(schema) == SCHEMA
    assert tape.records(reply)[0]["content_attribution_complete"]


@only_vllm
@pytest.mark.parametrize("has_parser", [False, True])
def test_a_grammar_spells_out_reasoning_unless_the_engine_waits_for_its_end(
    engine, start_route, has_parser
):
    engine.obeys_tags = not has_parser
    tape = start_route(chat_template=vocabularies.template("qwen3_thinking_2507"))

    for _ in range(2):
        tape.chat(HI, response_format=FORMAT)

    assert ("</think>" in engine.sampling["structured_outputs"]["structural_tag"]) is not has_parser
    assert [seen.json["max_tokens"] == 1 for seen in engine.seen] == [True, False, False]


@only_sglang
def test_what_a_router_drops_is_not_passed_over_in_silence(engine, start_route):
    engine.obeys_tags, engine.server_info = False, {"router_manager": True}
    tape = start_route()

    assert "tool_choice behind a router" in refusal(
        tape.chat(HI, tools=[WEATHER], tool_choice="required")
    )
    assert "logit_bias" in refusal(tape.chat(HI, logit_bias={"1": 1}))
    tape.chat(HI, response_format=FORMAT)
    assert json.loads(engine.sampling["json_schema"]) == SCHEMA


@only_sglang
def test_sglang_is_found_behind_a_router(engine, start_route):
    engine.owner = "local"
    engine.routes["/get_model_info"] = {"model_path": engine.base_model}
    tape = start_route()

    (record,) = tape.records(tape.chat(HI))

    assert record["content_attribution_complete"]


def test_an_unknown_upstream_is_refused_with_the_remedy(start_tape):
    with Upstream("openai", lambda _, reply: reply.send({}, 404)) as upstream:
        tape = start_tape(upstream=upstream.url, token_route=True)

        assert "Pass --engine" in refusal(tape.chat(HI), 502)


@only_vllm
@pytest.mark.parametrize(("status", "given"), [(401, 401), (503, 502)])
def test_an_engine_that_will_not_describe_itself_is_the_cause_given(
    engine, start_route, status, given
):
    engine.models_status = status
    tape = start_route()

    assert f"HTTP {status}" in refusal(tape.chat(HI), given)
    engine.models_status = 200
    assert tape.chat(HI).status_code == 200


@only_vllm
def test_a_missing_tokenizer_is_refused_with_the_remedy(engine, start_route):
    engine.base_model = "/no/such/model"

    assert "Pass --tokenizer" in refusal(start_route().chat(HI), 503)


@only_vllm
def test_calls_that_no_template_reads_are_refused_until_one_is_given(engine, start_route, tmp_path):
    chat_template = vocabularies.template("qwen3").replace("tool_call>", "action>")
    action = {"open": "<action>", "close": "</action>", "content": "json", "repeats": True}
    thinking = {"open": "<think>", "close": "</think>"}
    fields = {"content": {}, "thinking": thinking, "tool_calls": action}
    template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    (path := tmp_path / "template.json").write_text(json.dumps(template, indent=2), "utf-16")
    engine.say('<action>{"name": "get_weather", "arguments": {}}</action>', END)

    tape = start_route(chat_template=chat_template)
    assert "Pass a --response-template" in refusal(tape.chat(HI, tools=[WEATHER]))
    assert tape.chat(HI).status_code == 200

    tape = start_route(chat_template=chat_template, response_template=str(path), data_dir=tmp_path)
    (choice,) = tape.chat(HI, tools=[WEATHER]).json()["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["name"] == "get_weather"

    tape = start_route(response_template=str(path), data_dir=tmp_path / "stock")
    assert "Pass another --response-template" in refusal(tape.chat(HI, tools=[WEATHER]))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"native": True}, "--native"),
        ({"engine": "generic"}, "needs a known engine"),
        ({"token_route": False, "sampling_masks": True}, "needs --token-route"),
        ({"token_route": False, "response_template": "{}"}, "needs --token-route"),
        ({"response_template": "/no/such/file"}, "cannot read"),
        ({"response_template": '{"fields": {"content": {}}}'}, "start_anchor"),
        (
            {"response_template": '{"start_anchor": "a", "fields": {"a": {"open_pattern": 1}}}'},
            "type",
        ),
    ],
)
def test_settings_that_cannot_work_are_refused_at_the_start(settings, cause):
    with pytest.raises(ValueError, match=cause):
        ServerSettings(**{"upstream": "http://127.0.0.1:1", "token_route": True} | settings)


def test_an_older_transformers_is_named(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "5.10.4")

    with pytest.raises(ValueError, match=r"--token-route needs transformers 5\.25 or later"):
        ServerSettings(upstream="http://127.0.0.1:1", token_route=True)


def test_the_routes_own_field_from_an_agent_is_no_fault(engine, tape):
    engine.answer = lambda _, reply: reply.send({"error": {"message": "No."}}, 400)

    assert refusal(tape.chat(HI, token_route={"x": 1})) == "No."
    assert "token_route" in refusal(tape.chat(HI, token_route=3))


@only_vllm
def test_an_agents_own_call_to_tokenize_reaches_the_engine(engine, tape):
    engine.answer = lambda _, reply: reply.send({"token_strs": ["Hi"]})

    assert tape.post("/tokenize", json={"messages": HI}).json() == {"token_strs": ["Hi"]}


@only_sglang
def test_a_learned_context_is_forgotten_when_the_engine_is_asked_again(
    engine, start_route, monkeypatch
):
    monkeypatch.setattr("tokentape.proxy.upstreams.discovery._REDISCOVER_SECONDS", 0)
    message = "Requested token count exceeds the length of 100 tokens: 9 tokens from the input"
    answer, tape = engine.answer, start_route()
    engine.answer = lambda _, reply: reply.send({"error": {"message": message}}, 400)
    tape.chat(HI)
    engine.answer = answer

    wait_until(lambda: tape.chat(HI) and engine.sampling["max_new_tokens"] > 100, patience=20)


def test_a_silent_engine_ends_the_call(engine, start_route, stream):
    def answer(_, reply):
        if stream:
            reply.begin()
        reply.sees_hang_up()

    engine.answer = answer
    request = {"model": "policy", "input": "Hello", "stream": stream}

    reply = start_route(upstream_timeout=0.1).post("/v1/responses", json=request)

    assert ("sent nothing for 0.1 s" in reply.text, len(engine.seen)) == (True, 1)


# SGLang has `json_schema` only on Completions, and no engine's Chat reads it.
@pytest.mark.parametrize("name", [name for name in GRAMMARS if name != "json_schema"])
def test_each_field_that_marks_a_row_as_constrained_is_applied(name):
    value = {"structured_outputs": {"regex": "yes"}, "regex": "yes", "ebnf": 'root ::= "yes"'}[name]

    assert "yes" in json.dumps(_answer_format({name: value}))
