import pytest

from tests.agents.harness import Sandbox, assert_trainable, npm_package, recipe, say

pytestmark = pytest.mark.agents


@pytest.fixture
def sandbox(tape, tmp_path):
    return Sandbox(tmp_path / "agent", tape, npm_package("opencode-ai", "1.19.5"))


def bash(command):
    return {"name": "bash", "arguments": {"command": command, "description": "Run"}}


def turns_by_record(records, purpose=None):
    return [len(record["generations"]) for record in records if record["purpose"] == purpose]


@pytest.mark.parametrize(
    ("provider", "protocol", "turns"),
    [
        ("anthropic", "messages", [3]),
        ("openai", "responses", [3]),
        ("openai-compatible", "chat", [1, 1, 1]),
    ],
)
def test_a_tool_task_is_one_trainable_trajectory(tape, sandbox, provider, protocol, turns):
    script = say([bash("echo alpha > a.txt")], [bash("cat a.txt"), "\n", bash("pwd")], ["Done."])

    commands = recipe("opencode").replace("@ai-sdk/anthropic", f"@ai-sdk/{provider}")
    output = sandbox.run(commands, TASK=f"Write a file. {script}")

    exchanges, records = assert_trainable(tape)
    assert (output.strip(), (sandbox.work / "a.txt").read_text()) == ("Done.", "alpha\n")
    assert {(e["protocol"], e["grouped_by"]) for e in exchanges} == {(protocol, "client")}
    assert (turns_by_record(records), turns_by_record(records, "title")) == (turns, [1])


def test_a_sub_agent_is_a_history_of_its_parents_trajectory(tape, sandbox):
    child = {"description": "Write", "prompt": say([bash("echo beta > b.txt")], ["Written."])}
    script = say([{"name": "task", "arguments": child | {"subagent_type": "general"}}], ["Done."])

    commands = recipe("opencode").replace("opencode run", "opencode run --title Task")
    sandbox.run(commands, TASK=f"Delegate. {script}")

    exchanges, records = assert_trainable(tape)
    assert (sandbox.work / "b.txt").read_text() == "beta\n"
    assert [bool(exchange["thread"]) for exchange in exchanges] == [False, True, True, False]
    assert turns_by_record(records) == [2, 2]


@pytest.mark.parametrize("tape", ["vllm"], indirect=True)
def test_the_ai_sdks_item_references_keep_the_task_in_one_record(tape, sandbox):
    commands = recipe("opencode").replace("@ai-sdk/anthropic", "@ai-sdk/openai")
    commands = commands.replace('{"limit"', '{"options": {"store": true}, "limit"')

    sandbox.run(commands, TASK=f"Look. {say([bash('pwd')], ['Done.'])}")

    exchanges, records = assert_trainable(tape)
    assert "item_reference" in [item.get("type") for item in exchanges[-1]["request"]["input"]]
    assert turns_by_record(records) == [2]
