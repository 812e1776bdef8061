"""A row says what was sampled, by which weights and how it ended, or it is left out."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.proxy.test_steering import one_routed_token
from tests.support import toy
from tests.support.lab import WEATHER
from tests.support.servers import run
from tests.support.toy import user
from tokentape import Client

HELLO = [user("Hello")]
STRICT = WEATHER | {"function": WEATHER["function"] | {"strict": True}}


def generation_of(tape, reply, index=0):
    return tape.exchanges(reply)[-1]["generations"][index]


def rows(tape, name):
    page = tape.api("/records", format=name)
    return page["data"], page["left_out"]


@pytest.mark.parametrize(
    ("count", "asked", "expected"),
    [
        (1, 2, [[1], [1]]),
        (2, 3, [[1, 2], [1, 2]]),
        (20, 20, [[*range(1, 21)], [*range(1, 20), -1]]),
    ],
)
def test_an_unlikely_sampled_token_is_not_among_the_likeliest(
    upstream, start_tape, count, asked, expected
):
    def answer(seen, reply):
        whole = toy.completion(seen.json, {"content": "x"}, ids=([5], [1, 99]))
        for entry, token in zip(whole["choices"][0]["logprobs"]["content"], [1, 99], strict=True):
            listed = list(dict.fromkeys([token, *range(1, 30)]))[: seen.json["top_logprobs"]]
            entry["token"] = f"token_id:{token}"
            entry["top_logprobs"] = [{"token": f"token_id:{n}", "logprob": -n} for n in listed]
        reply.send(whole)

    upstream.answer = answer
    tape = start_tape(upstream=upstream.url, top_logprobs=count)

    assert generation_of(tape, tape.chat(HELLO))["top_token_ids"] == expected
    assert upstream.seen[0].json["top_logprobs"] == asked


@pytest.mark.parametrize(
    ("sent_rows", "fields", "is_kept"),
    [(8, {}, True), (4, {}, False), (8, {"n": 2}, True), (8, {"n": 2, "stream": True}, False)],
)
def test_sglangs_experts_get_no_guessed_shape_or_owner(
    upstream, start_tape, sent_rows, fields, is_kept
):
    def answer(seen, reply):
        if seen.path == "/generate":
            reply.send(one_routed_token(np.zeros((1, 6, 2))))
            return
        whole = toy.completion(seen.json, {"content": "x"}, ids=([5] * 5, [6] * 4))
        whole["choices"] = [whole["choices"][0] | {"index": n} for n in range(fields.get("n", 1))]
        del whole["usage"]
        experts = np.ones((sent_rows, 6, 2), "<i4")
        whole["sglext"] = {"routed_experts": base64.b64encode(experts).decode()}
        reply.stream([whole]) if fields.get("stream") else reply.send(whole)

    upstream.owner, upstream.answer = "sglang", answer
    tape = start_tape(upstream=upstream.url, routed_experts=2)

    generation = generation_of(tape, tape.chat(HELLO, **fields))

    assert generation["evidence_problem"] is None
    assert generation["routed_experts"] == ([[[1, 1]] * 6] * 8 if is_kept else None)


@pytest.mark.parametrize(("sampled", "ids"), [(1, [2]), (2, [1, 2]), (None, None)])
def test_an_echo_never_puts_a_loss_on_the_prompt(upstream, tape, sampled, ids):
    scores = {"tokens": ["a", "b"], "token_logprobs": [-0.1, -0.2]}
    choice = {"text": "ab", "logprobs": scores, "prompt_token_ids": [1], "token_ids": [1, 2]}
    whole = {
        "choices": [choice | {"finish_reason": "length"}],
        "usage": {"completion_tokens": sampled},
    }
    upstream.answer = lambda _, reply: reply.send(whole)

    reply = tape.post("/v1/completions", json={"model": "policy", "prompt": "a", "echo": True})

    assert [record["token_ids"] for record in tape.records(reply)] == ([[1, *ids]] if ids else [])
    assert generation_of(tape, reply)["evidence_problem"] == (None if ids else "echo_ambiguous")


def test_an_adapters_listed_name_samples_that_adapter_on_sglang(upstream, start_tape):
    upstream.owner, upstream.model = "sglang", "base"
    tape = start_tape(upstream=upstream.url)
    tape.chat(HELLO, model="base")
    upstream.adapters = [{"id": "step-2", "parent": "base"}]

    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda n: tape.chat(HELLO, f"/t/{n}", model="step-2"), range(4)))

    assert [seen.json.get("lora_path") for seen in upstream.seen] == [None] + ["step-2"] * 4
    assert tape.records(replies[0])[0]["model"] == "step-2"
    by_field = tape.chat(HELLO, "/t/field", model="base", lora_path="step-2")
    assert tape.records(by_field)[0]["model"] == "base:step-2"


@pytest.mark.parametrize(
    ("fields", "sampling"),
    [
        ({"response_format": {"type": "text"}, "tools": [WEATHER], "tool_choice": "auto"}, {}),
        ({"response_format": {"type": "json_object"}}, {"grammar": ["json_object"]}),
        ({"regex": "a+"}, {"grammar": ["regex"]}),
        ({"tools": [WEATHER], "tool_choice": "required"}, {"grammar": ["tool_choice"]}),
        ({"tools": [STRICT]}, {"grammar": ["strict_tools"]}),
        ({"tools": [STRICT], "tool_choice": "none"}, {}),
        (
            {"bad_words": ["no"], "custom_logit_processor": "…"},
            {"bad_words": ["no"], "custom_logit_processor": True},
        ),
    ],
)
def test_a_row_says_what_changed_its_distribution(tape, fields, sampling):
    tape.chat(HELLO, **fields)

    (row,), _ = rows(tape, "verl")

    assert row["sampling"] == [sampling]


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"use_beam_search": True}, "not_a_sample"),
        ({"session_params": {"id": "a"}}, "hidden_input"),
    ],
)
def test_what_is_no_sample_under_its_ids_gives_no_row(tape, fields, problem):
    reply = tape.chat(HELLO, **fields)

    assert generation_of(tape, reply)["evidence_problem"] == problem
    assert rows(tape, "verl") == ([], {"no_records": 1})


@pytest.mark.parametrize(
    ("release", "arguments", "last", "limit", "finish", "stop_tokens"),
    [
        ("0.24.0", '{"a": "rm bu', " bu", 2, "length", 0),
        ("0.24.0", '{"a": "rm bu', " bu", 9, "abort", 0),
        ("0.24.0", '{"a": "rm bu"}', " bu", 2, "length", 0),
        ("0.24.0", '{"a": "rm bu"}', " bu", 9, "abort", 0),
        ("0.24.0", '{"a": "<|im_end|> ends it"}', "<|im_end|>", 9, "tool_calls", 0),
        ("0.24.0", '{"a": "b"}', "", 9, "tool_calls", 0),
        ("0.24.0", '{"a": oops}', "<|im_end|>", 9, "tool_calls", 0),
        ("0.24.0", "{}", "<|im_end|>", 9, "tool_calls", 0),
        ("0.35.0", "{}", "<|im_end|>", 2, "tool_calls", 1),
    ],
)
@pytest.mark.parametrize("stream", [True, False])
def test_an_older_vllms_tool_calls_is_no_proof_of_an_end(
    upstream, tape, release, arguments, last, limit, finish, stop_tokens, stream
):
    def answer(seen, reply):
        message = {"tool_calls": [toy.tool_call("c", arguments)]}
        whole = toy.completion(seen.json, message, "tool_calls", ids=([5], [6, 7]))
        whole["choices"][0]["logprobs"]["content"][-1]["token"] = last
        signed = {"system_fingerprint": f"vllm-{release}"}
        if stream:
            reply.stream([chunk | signed for chunk in toy.chunks(whole)])
        else:
            reply.send(whole | signed)

    upstream.answer = answer

    generation = generation_of(tape, tape.chat(HELLO, stream=stream, max_tokens=limit))

    assert (generation["finish_reason"], generation["stop_tokens"]) == (finish, stop_tokens)
    # There is no tokenizer here to know the last id for a stop.
    statuses = [] if finish == "abort" else ["completed" if stop_tokens else "truncated"]
    assert [row["status"] for row in rows(tape, "slime")[0]] == statuses


@pytest.mark.parametrize(("context", "stop_reason"), [(5, "max_tokens"), (6, "tool_use")])
def test_a_call_that_fills_an_older_vllms_context_was_cut(
    upstream, start_tape, context, stop_reason
):
    message = {"tool_calls": [toy.tool_call("c", '{"a": "rm bu"}')]}
    upstream.answer = lambda seen, reply: reply.send(
        toy.completion(seen.json, message, "tool_calls", ids=([5, 5, 5], [6, 7]))
        | {"system_fingerprint": "vllm-0.24.0"}
    )
    upstream.adapters = [{"id": "other", "max_model_len": context}]
    tape = start_tape(upstream=upstream.url)

    reply = tape.post("/v1/messages", json={"model": "other", "max_tokens": 99, "messages": HELLO})

    assert reply.json()["stop_reason"] == stop_reason


def test_a_reply_with_no_finish_reason_is_not_exported_as_completed(upstream, tape):
    upstream.answer = lambda seen, r: r.send(toy.completion(seen.json, {"content": "x"}, None))

    tape.chat(HELLO)

    assert [row["status"] for row in rows(tape, "slime")[0]] == ["truncated"]


def test_an_unknown_finish_reason_is_no_normal_end(upstream, tape):
    upstream.answer = lambda seen, r: r.send(
        toy.completion(seen.json, {"content": "x"}, "repetition")
    )

    reply = tape.chat(HELLO)

    assert generation_of(tape, reply)["stop_tokens"] == 0
    assert rows(tape, "slime")[0][0]["status"] == "truncated"
    assert '"finish_reason":"length"' in tape.get("/api/v1/records?format=art").text


def test_rl_rows_with_a_caveat_are_counted_and_can_be_left_out(tape, tmp_path):
    tape.chat(HELLO, "/t/unversioned")
    tape.put("/api/v1/weight-version", json={"weight_version": "1"})
    tape.chat(HELLO, "/t/plain", top_p=1, top_k=-1, min_p=0)
    tape.chat(HELLO, "/t/both", top_p=0.9, regex="OK.")
    tape.chat(HELLO, "/t/top-k", top_k=20)
    counts = {"grammar": 1, "truncation": 2, "no_weight_version": 1}

    with Client(tape.url) as client:
        kept, strict = client.rows("verl"), client.rows("verl", exclude=list(counts))
        assert (len(list(kept)), kept.caveats) == (4, counts)
        assert [row["trajectory_id"] for row in strict] == ["plain"]
        assert (strict.left_out, strict.caveats) == (dict.fromkeys(counts, 1), {})
    options = ["--data-dir", tmp_path / "data", "--format", "verl", "--exclude", "grammar"]
    exported = run("export", tmp_path / "out", *options)
    manifest = json.loads(next((tmp_path / "out").glob("*/manifest.json")).read_text())
    assert "Left out: 1 grammar." in exported.stdout
    assert manifest["caveats"] == {"truncation": 1, "no_weight_version": 1}
    assert tape.get("/api/v1/records?exclude=grammar").status_code == 400


def test_a_row_says_that_a_part_of_it_has_no_weight_version(tape):
    reply = tape.chat(HELLO, "/t/a").json()["choices"][0]["message"]
    tape.put("/api/v1/weight-version", json={"weight_version": "1"})
    tape.chat([*HELLO, reply, user("More")], "/t/a")

    (row,), _ = rows(tape, "verl")

    assert row["weight_versions"] == [None, "1"]
    assert tape.exchanges("a")[0]["generations"][0]["weight_versions"] is None


@pytest.mark.parametrize(("version", "named"), [("default", []), ("7", ["7"]), (0, ["0"])])
def test_an_engines_default_is_no_weight_version(upstream, tape, version, named):
    spans = [{"version": version, "start": 0, "end": 4}]
    upstream.answer = lambda seen, reply: reply.send(
        toy.completion(seen.json, {"content": "OK."}) | {"metadata": {"weight_versions": spans}}
    )

    reply = tape.chat(HELLO)

    page = tape.api("/records", format="verl")
    assert [row["weight_versions"] for row in page["data"]] == [named]
    assert page["caveats"] == ({} if named else {"no_weight_version": 1})
    assert generation_of(tape, reply)["weight_versions"] == spans


@pytest.mark.parametrize(
    "part",
    [
        {"type": "prompt_embeds", "data": "AAAA"},
        {"type": "image_embeds", "image_embeds": "AAAA"},
        {"audio_embeds": "AAAA"},
    ],
)
def test_embeddings_in_a_message_are_a_hidden_input(upstream, tape, part):
    upstream.answer = lambda _, reply: reply.send(
        toy.completion({"model": "policy"}, {"content": "x"}, ids=([5], [6]))
    )

    reply = tape.chat([{"role": "user", "content": [part]}, *HELLO])

    assert generation_of(tape, reply)["evidence_problem"] == "hidden_input"


def test_a_strict_tool_in_a_system_message_is_a_grammar(tape):
    reply = tape.chat([{"role": "system", "content": "", "tools": [STRICT]}, *HELLO])

    assert tape.exchanges(reply)[0]["sampling"] == {"grammar": ["strict_tools"]}


@pytest.mark.parametrize(
    ("server", "grammar"),
    [
        ({"tool_call_parser": "glm47"}, ["tool_parser"]),
        ({"tool_call_parser": "glm47", "version": "0.5.15.post1"}, None),
        ({"tool_call_parser": "kimi_k3", "grammar_backend": "xgrammar"}, ["tool_parser"]),
        ({"tool_call_parser": "kimi_k3", "grammar_backend": "llguidance"}, None),
        ({"tool_call_parser": "qwen"}, None),
    ],
)
def test_a_grammar_that_sglangs_parser_adds_is_recorded(upstream, start_tape, server, grammar):
    def grammar_of(**fields):
        return tape.exchanges(tape.chat(HELLO, **fields))[-1]["sampling"].get("grammar")

    upstream.owner, upstream.server_info = "sglang", {"version": "1.0.1"} | server
    tape = start_tape(upstream=upstream.url)

    assert grammar_of(tools=[WEATHER]) == grammar
    assert grammar_of(tools=[WEATHER], tool_choice="none") is grammar_of() is None


def test_a_version_that_sglang_does_not_report_is_said_to_be_missing(upstream, start_tape):
    upstream.owner = "sglang"
    tape = start_tape(upstream=upstream.url)

    (exchange,) = tape.exchanges(tape.chat([user("Hi")], stream=True))

    (generation,) = exchange["generations"]
    count = len(generation["token_ids"])
    assert generation["weight_versions"] == [{"version": None, "start": 0, "end": count}]
