import json
import time

import pytest

from tests.agents.harness import Sandbox, assert_trainable, npm_package, recipe, say
from tests.support import toy
from tokentape.proxy import downstream

pytestmark = pytest.mark.agents


def sandbox(tmp_path, tape):
    return Sandbox(tmp_path / "agent", tape, npm_package("@openai/codex", "0.177.3"))


@pytest.fixture
def box(tmp_path, tape):
    return sandbox(tmp_path, tape)


def codex(*settings):
    options = "".join(f" -c {setting}" for setting in settings)
    return recipe("Codex").replace("codex exec", f"codex exec{options}")


def shell(command):
    return {"name": "exec_command", "arguments": {"cmd": command, "yield_time_ms": 30000}}


def test_a_tool_task_is_one_record(box, tape):
    script = say(
        [shell("echo café > a.txt"), "\n", shell("echo two > b.txt")],
        [shell("cat a.txt b.txt > c.txt")],
        ["All done."],
    )

    output = box.run(codex(), TASK=f"Write the files. {script}")

    assert (output.strip(), (box.work / "c.txt").read_text()) == ("All done.", "café\ntwo\n")
    exchanges, records = assert_trainable(tape)
    assert [exchange["grouped_by"] for exchange in exchanges] == ["client"] * 3
    assert len(records) == 1


def test_a_sub_agent_is_a_history_of_its_parents_trajectory(box, tape):
    child = say([shell("echo child > child.txt")], ["Written."])
    script = say(
        [{"name": "multi_agent_v1__spawn_agent", "arguments": {"message": f"Write it. {child}"}}],
        # Codex would cut the child off. The brackets keep this command from finding itself.
        [shell("until grep -rqs 'task_complet[e]' ~/.codex/sessions; do sleep 1; done")],
        ["All done."],
    )

    box.run(codex(), TASK=f"Delegate. {script}")

    assert (box.work / "child.txt").read_text() == "child\n"
    exchanges, records = assert_trainable(tape)
    assert sorted(bool(exchange["thread"]) for exchange in exchanges) == [False] * 3 + [True] * 2
    assert len(records) >= 2


@pytest.mark.parametrize("tape", ["sglang"], indirect=True)  # It serves any model name.
def test_the_custom_tool_of_an_openai_model_name_edits_a_file(box, tape):
    patch = '*** Begin Patch\n*** Add File: a.txt\n+"café"\n*** End Patch\n'
    script = say([{"name": "apply_patch", "arguments": {"input": patch}}], ["All done."])

    box.run(codex(), TASK=f"Write the file. {script}", MODEL="gpt-5.5")

    assert (box.work / "a.txt").read_text() == '"café"\n'
    exchanges, records = assert_trainable(tape)
    assert exchanges[0]["response"]["output"][-1]["type"] == "custom_tool_call"
    assert len(records) == 1


def test_a_compaction_is_labelled_and_stays_in_the_trajectory(box, tape):
    # Without a marker of its own in the summary, the script would begin again.
    script = say([shell("echo hi")], ["Summary. SAY[ok]"])

    box.run(codex("model_auto_compact_token_limit=1000"), TASK=f"Greet. {script}")

    exchanges, _ = assert_trainable(tape)
    assert [exchange["purpose"] for exchange in exchanges] == [None, "compaction", None]


def test_a_call_of_an_aborted_reply_is_never_run(tmp_path, upstream, start_tape):
    tape = start_tape(upstream=upstream.url)
    box = sandbox(tmp_path, tape)
    calls = [toy.tool_call(n, json.dumps({"cmd": f"touch {n}"}), "exec_command") for n in "ab"]
    replies = [({"tool_calls": calls}, "abort"), ({"content": "All done."}, "stop")]
    upstream.answer = lambda seen, reply: reply.stream(
        toy.chunks(toy.completion(seen.json, *replies.pop(0)))
    )

    output = box.run(codex(), TASK="Write the files.")

    assert (output.strip(), list(box.work.glob("[ab]"))) == ("All done.", [])
    (trajectory,) = tape.trajectories()
    assert [e["status"] for e in tape.exchanges(trajectory)] == ["aborted", "complete"]


def test_keep_alives_hold_off_the_idle_timeout(tmp_path, upstream, start_tape, monkeypatch):
    monkeypatch.setattr(downstream, "KEEP_ALIVE_SECONDS", 0.2)
    box = sandbox(tmp_path, start_tape(upstream=upstream.url))
    upstream.answer = toy.answering(lambda _: time.sleep(12) or {"content": "All done."})

    output = box.run(codex("model_providers.tokentape.stream_idle_timeout_ms=5000"), TASK="Wait.")

    assert (output.strip(), len(upstream.seen)) == ("All done.", 1)


def test_a_refusal_inside_the_stream_is_not_sent_again(tmp_path, upstream, start_tape):
    tape = start_tape(upstream=upstream.url)
    box = sandbox(tmp_path, tape)
    upstream.answer = lambda _, reply: reply.stream([{"error": {"message": "Long.", "code": 400}}])

    with pytest.raises(AssertionError, match="Long"):
        box.run(codex(), TASK="Go.")

    assert [found["exchange_count"] for found in tape.trajectories()] == [1]


def test_the_built_in_provider_goes_on_from_a_compaction(tmp_path, upstream, start_tape):
    box = sandbox(tmp_path, start_tape(upstream=upstream.url))
    echo = toy.tool_call("a", json.dumps({"cmd": "echo hi"}), "exec_command")
    replies = [{"tool_calls": [echo]}, {"content": "We said hi."}, {"content": "All done."}]
    upstream.answer = toy.answering(lambda _: replies.pop(0))
    built_in = ("model_provider=openai", "openai_base_url=http://127.0.0.1:8400/v1")

    output = box.run(
        codex(*built_in, "model_auto_compact_token_limit=1000"), TASK="Greet.", CODEX_API_KEY="k"
    )

    assert output.strip() == "All done."
    assert "summary:\n\nWe said hi." in upstream.seen[-1].json["messages"][-1]["content"]
