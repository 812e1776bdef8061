"""Small data sets, and the files that they come in."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.draws import A, B, draw
from tests.support.exports import rows_of
from tests.support.toy import tool_call, user

TIDE = {
    "name": "tide",
    "description": "The tide in a port",
    "parameters": {"type": "object", "properties": {"port": {"type": "string"}}},
}
TOOLS = [{"type": "function", "function": TIDE}]
ASKED = user("When is high tide in Brest?")
CALL = tool_call("c1", '{"port": "Brest"}', "tide")


def said(text, **more):
    return {"role": "assistant", "content": text} | more


def result(text, call_id="c1"):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def write(path, *rows):
    """As JSONL, or as a Parquet file in which each column has one type."""
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_struct_array(pa.array(rows)), path)
    else:
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def as_text(row):
    """Return a row with every structure as JSON text, as tables hold those of mixed types."""
    return {k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in row.items()}


def exported(store, format, *options):
    return rows_of(store.export(f"--format={format}", "--file-type=jsonl", *options))


def delegating():
    """An agent has a sub-agent find something out, and then answers."""
    opening = [{"role": "system", "content": "Be brief."}, ASKED]
    calling = said(
        None, reasoning="Ask.", tool_calls=[tool_call("c1", '{"task":"Find the tide."}')]
    )
    answered = {"messages": [*opening, calling, result("12:10")], "tools": TOOLS}
    task = {"messages": [user("Find the tide.")]}
    first = {
        "finish_reason": "tool_calls",
        "weight_versions": [{"version": "7", "start": 0, "end": 3}],
    }
    return [
        draw(*A, request={"messages": opening, "tools": TOOLS}, reply=calling, generation=first),
        draw([1, 13, 3], [24, 2], request=task, reply=said("12:10"), thread="helper"),
        draw(*B, request=answered, reply=said("At noon."), sampling={"temperature": 0.5}),
    ]
