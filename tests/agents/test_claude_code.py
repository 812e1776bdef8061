import json

import pytest

from tests.agents.harness import Sandbox, assert_trainable, npm_package, recipe, say
from tests.support import toy

pytestmark = pytest.mark.agents


def sandbox_for(tape, folder):
    return Sandbox(folder / "agent", tape, npm_package("@anthropic-ai/claude-code", "2.1.358"))


@pytest.fixture
def sandbox(tape, tmp_path):
    return sandbox_for(tape, tmp_path)


def bash(command):
    return {"name": "Bash", "arguments": {"command": command}}


def test_a_tool_task_is_one_trainable_record(tape, sandbox):
    script = say([bash("echo alpha > a.txt")], [bash("cat a.txt"), "\n", bash("pwd")], ["Done."])

    output = sandbox.run(recipe("Claude Code"), TASK=f"Write a file. {script}")

    exchanges, records = assert_trainable(tape)
    assert (output.strip(), (sandbox.work / "a.txt").read_text()) == ("Done.", "alpha\n")
    assert [(e["protocol"], e["grouped_by"]) for e in exchanges] == [("messages", "client")] * 3
    assert [record["split_reason"] for record in records] == [None]


def test_a_sub_agent_is_a_history_of_its_parents_trajectory(tape, sandbox):
    child = {"description": "Write", "prompt": say([bash("echo beta > b.txt")], ["Written."])}
    child |= {"subagent_type": "general-purpose", "run_in_background": False}
    script = say([{"name": "Agent", "arguments": child}], ["Done."])

    sandbox.run(recipe("Claude Code"), TASK=f"Delegate. {script}")

    exchanges, records = assert_trainable(tape)
    assert (sandbox.work / "b.txt").read_text() == "beta\n"
    assert [bool(exchange["thread"]) for exchange in exchanges] == [False, True, True, False]
    assert [len(record["generations"]) for record in records] == [2, 2]


def test_rewritten_arguments_and_a_compaction_leave_every_reply_trainable(tape, sandbox):
    reordered = {"name": "Bash", "arguments": {"description": "Look", "command": "pwd"}}
    resumed = recipe("Claude Code").replace("--print", "--print --continue")

    sandbox.run(recipe("Claude Code"), TASK=f"Look. {say([reordered], ['Done.'])}")
    sandbox.run(resumed, TASK="/compact")

    _, records = assert_trainable(tape)
    assert records[1]["split_reason"]["kind"] == "arguments_rewritten"
    assert [record["purpose"] for record in records[:3]] == [None, None, "compaction"]


def test_an_aborted_reply_is_asked_for_again_and_its_call_is_not_run(
    upstream, start_tape, tmp_path
):
    def answer(seen, reply):
        if len(upstream.seen) > 1:
            toy.answering()(seen, reply)
        else:
            call = toy.tool_call("call_1", '{"command": "touch ran"}', "Bash")
            reply.stream(toy.chunks(toy.completion(seen.json, {"tool_calls": [call]}, "abort")))

    upstream.answer = answer
    tape = start_tape(upstream=upstream.url)
    sandbox = sandbox_for(tape, tmp_path)

    output = sandbox.run(recipe("Claude Code"), TASK="Go")

    (trajectory,) = tape.trajectories()
    assert (output.strip(), list(sandbox.work.iterdir())) == ("OK.", [])
    assert [exchange["status"] for exchange in tape.exchanges(trajectory)] == [
        "aborted",
        "complete",
    ]
    assert upstream.seen[0].json["messages"] == upstream.seen[1].json["messages"]


def scripted(upstream, *replies):
    """Have the upstream give these messages and finish reasons, and then a last word."""
    left = list(replies)

    def answer(seen, reply):
        message, finish = left.pop(0) if left else ({"content": "Done."}, "stop")
        reply.stream(toy.chunks(toy.completion({"messages": []}, message, finish)))

    upstream.answer = answer


def calling(name, **arguments):
    return {"tool_calls": [toy.tool_call(f"call_{name}", json.dumps(arguments), name)]}


@pytest.mark.parametrize(("finish", "is_run"), [("length", False), ("tool_calls", True)])
def test_a_call_that_the_parser_closed_runs_only_if_it_was_not_cut(
    upstream, start_tape, tmp_path, finish, is_run
):
    sandbox = sandbox_for(start_tape(upstream=upstream.url), tmp_path)
    scripted(upstream, (calling("Bash", command="touch half"), finish))

    output = sandbox.run(recipe("Claude Code"), TASK="Write a file.")

    assert (output.strip(), (sandbox.work / "half").exists()) == ("Done.", is_run)


def test_reading_a_pdf_does_not_end_the_session(upstream, start_tape, tmp_path):
    sandbox = sandbox_for(start_tape(upstream=upstream.url), tmp_path)
    (sandbox.work / "a.pdf").write_bytes(b"%PDF-1.4\n%%EOF\n")
    scripted(upstream, (calling("Read", file_path=str(sandbox.work / "a.pdf")), "tool_calls"))

    output = sandbox.run(recipe("Claude Code"), TASK="Sum up a.pdf.")

    assert output.strip() == "Done."
    assert "[A PDF cannot be shown" in str(upstream.seen[-1].json["messages"][-2:])
