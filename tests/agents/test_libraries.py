"""The recipes for the OpenAI Agents SDK and LangChain."""

import importlib

import pytest

from tests.agents.harness import Sandbox, assert_trainable, recipe, say
from tests.support.lab import FOLDER

pytestmark = pytest.mark.agents


@pytest.fixture
def box(tmp_path, tape, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    python = importlib.import_module("labkit.venvs").ensure_venv("clients")
    return Sandbox(tmp_path / "agent", tape, python.parent)


def weather(city):
    return {"name": "get_weather", "arguments": {"city": city}}


STREAMING_SDK = """
import asyncio


async def stream():
    run = Runner.run_streamed(agent, os.environ["TASK"], auto_previous_response_id=True)
    async for _ in run.stream_events():
        pass
    print(run.final_output)


asyncio.run(stream())
"""


def run(box, program):
    task = say([weather("Paris"), "\n", weather("Zürich")], [weather("Oslo")], ["All sunny."])
    return box.run('python -c "$PROGRAM"', PROGRAM=program, TASK=f"Weather? {task}").strip()


def sdk_streamed_by_previous_response_id():
    return recipe("OpenAI Agents SDK", "python").rpartition("print(")[0] + STREAMING_SDK


def langchain_streamed():
    return recipe("LangChain", "python").replace("ChatOpenAI(", "ChatOpenAI(streaming=True,")


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(lambda: recipe("OpenAI Agents SDK", "python"), id="sdk"),
        pytest.param(lambda: recipe("LangChain", "python"), id="langchain"),
        sdk_streamed_by_previous_response_id,
        langchain_streamed,
    ],
)
def test_a_tool_task_is_one_record(box, tape, program):
    assert run(box, program()) == "All sunny."

    exchanges, records = assert_trainable(tape)
    assert (len(exchanges), len(records)) == (3, 1)
    assert "21 C in Oslo" in str(exchanges[-1]["request"])
