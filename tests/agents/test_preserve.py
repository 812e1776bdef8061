import pytest

from tests.agents.harness import Sandbox, assert_trainable, npm_package, recipe, say
from tests.agents.test_claude_code import bash, sandbox_for
from tests.agents.test_codex import shell
from tests.support.lab import engine_url

pytestmark = [
    pytest.mark.agents,
    pytest.mark.usefixtures("patient_preserving"),
    pytest.mark.parametrize("engine", ["vllm", "sglang", "sglang-router"]),
]


def settings_for(engine):
    """That router passes ids only on the token route."""
    by_tokens = engine == "sglang-router"
    return {"upstream": engine_url(engine), "preserve_history": True, "token_route": by_tokens}


def assert_one_record(tape, turns):
    exchanges, records = assert_trainable(tape)
    notes = [exchange["notes"]["preserve_history"] for exchange in exchanges]
    assert [note["reason"] for note in notes] == ["first_turn"] + [None] * (turns - 1)
    assert [record["content_attribution_complete"] for record in records] == [True]


def test_a_resumed_codex_task_is_one_record(engine, start_tape, tmp_path):
    tape = start_tape(**settings_for(engine))
    box = Sandbox(tmp_path / "agent", tape, npm_package("@openai/codex", "0.177.3"))
    first = say([shell("echo one > a.txt"), "\n", shell("echo two > b.txt")], ["Written."])
    second = say([shell("cat a.txt b.txt > c.txt")], ["Joined."])

    box.run(recipe("Codex"), TASK=f"Write the files. {first}")
    box.run(recipe("Codex").replace('"$TASK"', 'resume --last "$TASK"'), TASK=f"Join. {second}")

    assert (box.work / "c.txt").read_text() == "one\ntwo\n"
    assert_one_record(tape, turns=4)


def test_a_resumed_claude_code_task_is_one_record(engine, start_tape, tmp_path):
    tape = start_tape(**settings_for(engine), restore_tool_calls=True)
    box = sandbox_for(tape, tmp_path)
    tidied = bash(f"cd {box.work} && echo one > a.txt")
    reordered = {
        "name": "Bash",
        "arguments": {"description": "Write", "command": "echo two > b.txt"},
    }
    first = say([tidied, "\n", reordered], ["Written."])
    second = say([bash("cat a.txt b.txt > c.txt")], ["Joined."])

    box.run(recipe("Claude Code"), TASK=f"Write the files. {first}")
    box.run(recipe("Claude Code").replace("--print", "--print --continue"), TASK=f"Join. {second}")

    assert (box.work / "c.txt").read_text() == "one\ntwo\n"
    assert_one_record(tape, turns=4)
    returned = tape.exchanges(tape.trajectories()[0])[1]["chat_request"]["messages"]
    calls = [call for message in returned for call in message.get("tool_calls", [])]
    assert calls[0]["function"]["arguments"] == '{"command": "echo one > a.txt"}'
