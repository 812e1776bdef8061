import pytest

from tests.agents.harness import Sandbox, assert_trainable, npm_package, recipe, say

pytestmark = pytest.mark.agents


@pytest.fixture
def box(tmp_path, tape):
    return Sandbox(tmp_path / "agent", tape, npm_package("@openai/codex", "0.177.3"))


def shell(command):
    return {"name": "exec_command", "arguments": {"cmd": command}}


def test_a_tool_task_is_one_record(box, tape):
    script = say(
        [shell("echo café > a.txt"), "\n", shell("echo two > b.txt")],
        [shell("cat a.txt b.txt > c.txt")],
        ["All done."],
    )

    output = box.run(recipe("Codex"), TASK=f"Write the files. {script}")

    assert (output.strip(), (box.work / "c.txt").read_text()) == ("All done.", "café\ntwo\n")
    exchanges, records = assert_trainable(tape)
    assert [exchange["grouped_by"] for exchange in exchanges] == ["client"] * 3
    assert len(records) == 1


def test_a_sub_agent_is_a_history_of_its_parents_trajectory(box, tape):
    child = say([shell("echo child > child.txt")], ["Written."])
    script = say(
        [{"name": "multi_agent_v1__spawn_agent", "arguments": {"message": f"Write it. {child}"}}],
        [shell("until [ -e child.txt ]; do sleep 1; done")],
        ["All done."],
    )

    box.run(recipe("Codex"), TASK=f"Delegate. {script}")

    assert (box.work / "child.txt").read_text() == "child\n"
    exchanges, records = assert_trainable(tape)
    assert len({exchange["thread"] for exchange in exchanges}) == 2
    assert len(records) >= 2
