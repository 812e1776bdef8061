"""smolagents, aider and DSPy, none of which sends a reply back as it came."""

import importlib
import json

import pytest

from tests.agents.harness import Sandbox, assert_trainable, recipe, say
from tests.support.lab import FOLDER, lab

pytestmark = pytest.mark.agents

NAMED = "/t/rollout-1"
THREE_AT_ONCE = """
from concurrent.futures import ThreadPoolExecutor


def rollout(number):
    own = OpenAIModel(model.model_id, api_base=str(model.client.base_url), api_key="unused")
    return type(agent)([get_weather], own, verbosity_level=-1, stream_outputs=number > 0).run(
        os.environ["TASK"]
    )


with ThreadPoolExecutor(3) as pool:
    # vLLM streams these arguments with a stray brace, so smolagents returns them unparsed.
    assert all("Sunny." in answer for answer in pool.map(rollout, range(3)))
"""


@pytest.fixture
def box_with(tmp_path, tape, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    ensure_venv = importlib.import_module("labkit.venvs").ensure_venv
    return lambda name: Sandbox(tmp_path / "agent", tape, ensure_venv(name).parent)


def run(box, program, task):
    # smolagents reads a tool's source, so the program has to be a file.
    (box.work / "agent.py").write_text(program)
    return box.run("python agent.py", TASK=f"Weather? {task}").strip()


def call_counts(tape):
    return [trajectory["exchange_count"] for trajectory in tape.trajectories()]


def required_calls(request):
    """`tool_choice: required` puts a grammar on the reply, and each engine spaces it otherwise."""
    space = " " if request.node.callspec.params["tape"] == "vllm" else ""
    calls = [("get_weather", "city", "Paris"), ("get_weather", "city", "Oslo")]
    turns = [
        "<think>\nLook.\n</think><tool_call>\n"
        f'{{"name":{space}"{name}", "arguments":{space}{json.dumps({key: value})}}}\n</tool_call>'
        for name, key, value in [*calls, ("final_answer", "answer", "Sunny.")]
    ]
    return lab("say", json.dumps(turns))


def code(_):
    lines = "print(get_weather('Paris'))", "print(get_weather('Oslo'))", "final_answer('Sunny.')"
    return say(*([f"Thought: Next.\n<code>\n{line}\n</code>"] for line in lines))


SMOLAGENTS = pytest.mark.parametrize(
    ("kind", "task"), [("ToolCallingAgent", required_calls), ("CodeAgent", code)]
)


@SMOLAGENTS
def test_a_smolagents_run_is_one_trajectory(box_with, tape, request, kind, task):
    program = recipe("smolagents", "python").replace("ToolCallingAgent", kind)

    assert run(box_with("smolagents"), program, task(request)) == "Sunny."

    exchanges, records = assert_trainable(tape)
    assert [exchange["grouped_by"] for exchange in exchanges] == ["new", "reply", "reply"]
    assert len(records) == 3
    assert "21 C in Oslo" in str(exchanges[-1]["request"])


@SMOLAGENTS
def test_equal_smolagents_runs_stay_whole_and_apart(box_with, tape, request, kind, task):
    program = recipe("smolagents", "python").replace("ToolCallingAgent", kind)
    program = program.rpartition("print(")[0] + THREE_AT_ONCE

    run(box_with("smolagents"), program, task(request))

    assert [
        [len(exchange["request"]["messages"]) for exchange in tape.exchanges(trajectory)]
        for trajectory in tape.trajectories()
    ] == [[2, 4, 6]] * 3


def assert_whole_only_if_named(tape, base, calls):
    assert call_counts(tape) == ([calls] if base else [1] * calls)
    assert tape.api("/stats")["trajectories_single_call"] == (0 if base else calls)
    if base:
        assert len(assert_trainable(tape)[1]) == calls


@pytest.mark.parametrize("base", [NAMED, ""])
def test_aider_needs_a_name(box_with, tape, base):
    box = box_with("aider")
    (box.work / "main.py").write_text("print(0)\n")
    # The linter finds fault with this edit, so aider asks again.
    task = say(["main.py\n```\nprint(1\n```\n"])

    box.run(recipe("aider").replace(NAMED, base), TASK=f"Print 1. {task}")

    assert (box.work / "main.py").read_text() == "print(1\n"
    assert_whole_only_if_named(tape, base, calls=2)


def react_turn(name, **arguments):
    calls = json.dumps({"tool_calls": [{"name": name, "args": arguments}]})
    return [f"<next_thought>\nNext.\n</next_thought>\n<tool_calls>\n{calls}\n</tool_calls>"]


@pytest.mark.parametrize("base", [NAMED, ""])
def test_dspy_needs_a_name(box_with, tape, base):
    turns = [react_turn("get_weather", city=city) for city in ("Paris", "Oslo")]
    task = say(*turns, react_turn("submit", answer="Sunny."))

    assert run(box_with("dspy"), recipe("DSPy", "python").replace(NAMED, base), task) == "Sunny."

    assert_whole_only_if_named(tape, base, calls=3)
