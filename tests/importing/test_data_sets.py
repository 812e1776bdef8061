"""The spellings that data sets have for one conversation."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.data_sets import ASKED, CALL, TIDE, TOOLS, as_text, result, said, write
from tests.support.toy import tool_call, user
from tokentape.importing.files import read_trajectories
from tokentape.model.messages import Strictness, message_key

SYSTEM = {"role": "system", "content": "Be brief."}
MESSAGES = [SYSTEM, ASKED, said(None, tool_calls=[CALL]), result("12:10"), said("At noon.")]
PLAIN = {"messages": MESSAGES, "tools": TOOLS}
BARE = {"name": "tide", "arguments": {"port": "Brest"}}
FILLED = BARE["arguments"] | {"knots": None}
TWICE = tool_call("c1", json.dumps(CALL["function"]["arguments"]), "tide")
BLOCKS = [
    ASKED,
    said([{"type": "tool_use", "id": "c1", "name": "tide", "input": {"port": "Brest"}}]),
    user([{"type": "tool_result", "tool_use_id": "c1", "content": "12:10"}]),
    said([{"type": "text", "text": "At noon."}]),
]
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief."}],
    "tools": [
        {"name": "tide", "description": TIDE["description"], "input_schema": TIDE["parameters"]}
    ],
}


def turns(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


def parts(role, kind, value):
    return {"role": role, "content": [{"type": kind, "value": value}]}


SPELLINGS = {
    "plain": PLAIN,
    "functions": {
        "functions": [TIDE],
        "messages": [
            *MESSAGES[:2],
            {"role": "assistant", "function_call": CALL["function"]},
            {"role": "function", "name": "tide", "content": "12:10"},
            MESSAGES[4],
        ],
    },
    "columns as text": as_text(PLAIN | {"metadata": {"a": 1}}),
    "items as text": {name: list(map(json.dumps, items)) for name, items in PLAIN.items()},
    "fields as text": {
        "messages": list(map(as_text, MESSAGES)),
        "tools": [{"type": "function", "function": as_text(TIDE)}],
    },
    "arguments encoded twice": PLAIN
    | {"messages": [*MESSAGES[:2], said(None, tool_calls=[TWICE]), *MESSAGES[3:]]},
    "a call in both fields": PLAIN
    | {
        "messages": [
            *MESSAGES[:2],
            MESSAGES[2] | {"function_call": CALL["function"]},
            *MESSAGES[3:],
        ]
    },
    "an empty column beside": {"messages": [], "conversation": MESSAGES, "tools": TOOLS},
    "a bare call that a table has filled": PLAIN
    | {
        "messages": [
            *MESSAGES[:2],
            said(None, tool_calls=[BARE | {"id": "c1", "arguments": FILLED}]),
            *MESSAGES[3:],
        ]
    },
    "calls without ids": PLAIN
    | {
        "messages": [
            *MESSAGES[:2],
            said("", tool_calls=[{"type": "function", "function": BARE}]),
            {"role": "tool", "name": "tide", "content": "12:10"},
            MESSAGES[4],
        ]
    },
    "ShareGPT": {
        "system": "Be brief.",
        "tools": json.dumps([TIDE]),
        "conversations": turns(
            ("human", ASKED["content"]),
            ("function_call", json.dumps(BARE)),
            ("observation", "12:10"),
            ("gpt", "At noon."),
        ),
    },
    "parts with a value": {
        "tools": json.dumps(TOOLS),
        "messages": [
            parts("system", "text", "Be brief."),
            parts("user", "text", ASKED["content"]),
            parts("assistant", "tool_call", json.dumps(BARE)),
            parts("tool", "text", "12:10"),
            parts("assistant", "text", "At noon."),
        ],
    },
    "Anthropic": ANTHROPIC | {"messages": BLOCKS},
    "Anthropic as text": as_text(ANTHROPIC) | {"messages": list(map(as_text, BLOCKS))},
    "Anthropic that a table has filled": ANTHROPIC
    | {"messages": [ASKED, said([BLOCKS[1]["content"][0] | {"input": FILLED}]), *BLOCKS[2:]]},
    "prompt and completion": {"prompt": MESSAGES[:2], "completion": MESSAGES[2:], "tools": TOOLS},
}


def read(data):
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    return [give() for _, give in read_trajectories(io.BytesIO(data), {})]


def calls(data):
    """Return the tools and the messages of each call, its reply too."""
    return [
        (call.request.get("tools"), [*call.request["messages"], call.generations[0].message])
        for incoming in read(data)
        for call in incoming.exchanges
    ]


def keys(messages):
    return [message_key(message, Strictness.CONTENT) for message in messages]


def trained(row):
    return [messages[-1]["content"] for _, messages in calls(row)]


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_the_same_conversation(name):
    (_, first), (tools, last) = calls(SPELLINGS[name])

    assert (tools, keys(first), keys(last)) == (TOOLS, keys(MESSAGES[:3]), keys(MESSAGES))
    assert last[3]["tool_call_id"] == last[2]["tool_calls"][0]["id"]
    assert read(SPELLINGS[name])[0].unread == set()


def test_a_plain_line_keeps_the_ids_that_earlier_releases_gave_it():
    (incoming,) = read(SPELLINGS["calls without ids"])

    assert [incoming.id, *(call.id for call in incoming.exchanges)] == [
        "import_f50fc3b73cc1ba653da569bb",
        "ex_f7d1b1784ddcc20bf186dced",
        "ex_9758ed31021804dc3bd27c50",
    ]


def test_what_a_table_fills_in_for_other_rows_is_taken_out(tmp_path):
    wind = {"name": "wind", "parameters": {"properties": {"knots": {"minimum": 0}}}}
    other = {"type": "function", "function": {"name": "wind", "arguments": {"knots": 3}}}
    rows = [
        SPELLINGS["calls without ids"],
        {
            "messages": [ASKED, said("", tool_calls=[other], reasoning="Hm.")],
            "tools": [{"type": "function", "function": wind}],
        },
    ]
    file = write(tmp_path / "in.parquet", *rows)
    saved_as_json = pq.read_table(file).to_pylist()

    assert saved_as_json[0]["tools"][0]["function"]["parameters"]["properties"]["knots"] is None
    assert calls(file.read_bytes()) == calls(rows)
    assert [(t, keys(m)) for t, m in calls(saved_as_json)] == [(t, keys(m)) for t, m in calls(rows)]


def test_a_parquet_file_is_read_a_few_rows_at_a_time(tmp_path):
    texts = (str(n).zfill(10_000) for n in range(2000))
    table = pa.Table.from_pylist([{"messages": [user(text), said("x")]} for text in texts])
    options = {"use_dictionary": False, "compression": None, "write_batch_size": 16}
    pq.write_table(table, path := tmp_path / "in.parquet", **options)
    before = pa.total_allocated_bytes()

    with path.open("rb") as file:
        held = [pa.total_allocated_bytes() - before for _ in read_trajectories(file, {})]

    assert len(held) == 2000 and max(held) < table.nbytes / 3


@pytest.mark.parametrize(
    "mask",
    [
        *({name: 0} for name in ("weight", "step_loss_mask", "loss_mask", "loss_weight")),
        *({name: False} for name in ("loss", "train", "training", "trainable")),
        {"masked": True},
    ],
)
def test_a_masked_turn_is_context(mask):
    messages = [user("2 + 2?"), said("Five.", **mask), user("Again."), said("Four.")]

    assert trained({"messages": messages}) == ["Four."]


def test_masks_of_a_whole_line_and_of_blocks():
    messages = [user("2 + 2?"), said("Five."), user("Again."), said("Four.")]
    blocks = [BLOCKS[0], BLOCKS[1] | {"weight": 0}, *BLOCKS[2:]]

    assert trained({"messages": messages, "loss_mask": [0, 0, 0, 1]}) == ["Four."]
    assert trained({"prompt": messages[:3], "completion": messages[3:]}) == ["Four."]
    assert trained({"prompt": turns(("human", "Go")), "completion": turns(("gpt", "x"))}) == ["x"]
    assert trained({"messages": blocks}) == ["At noon."]


def test_reasoning_in_parts_and_before_a_call():
    thinking = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Four."}]
    calling = turns(
        ("human", "Go"), ("function_call", f"<think>\nHm.\n</think>\n{json.dumps(BARE)}")
    )

    ((_, (_, one)),) = calls({"messages": [user("Go"), said(thinking)]})
    ((_, (_, two)),) = calls({"conversations": calling})

    assert one == said("Four.", reasoning_content="Hm.")
    assert (two["reasoning_content"], keys([two])) == ("Hm.", keys(MESSAGES[2:3]))


def test_calls_in_turns_of_their_own_are_one_reply_and_get_their_own_results():
    wind = {"name": "wind", "arguments": {}}
    messages = [ASKED, said("Let me see."), *turns(*(("tool_call", c) for c in (BARE, wind)))]
    messages += [{"role": "tool", "name": name, "content": {"ok": 1}} for name in ("wind", "tide")]

    _, (_, (_, reply, *results, _)) = calls({"messages": [*messages, said("Done.")]})

    assert [r["tool_call_id"] for r in results] == [c["id"] for c in reply["tool_calls"]][::-1]
    assert (reply["content"], results[0]["content"]) == ("Let me see.", '{"ok": 1}')


def test_text_that_only_looks_like_parts_stays_text():
    text = json.dumps([{"type": "text", "text": "a"}])

    for asked in ("Write JSON.", [{"type": "text", "text": "Give the page's layout."}]):
        assert trained({"messages": [user(asked), said(text)]}) == [text]


def test_what_hermes_has_already_rendered_is_not_rendered_again():
    listing = f"Use these: <tools>\n{json.dumps(TOOLS)}\n</tools>"
    calling = f"<tool_call>\n{json.dumps(BARE)}\n</tool_call>"
    answer = "<tool_response>\n12:10\n</tool_response>"
    texts = [listing, "When?", calling, answer, "Noon."]
    spoken = turns(*zip(("system", "human", "gpt", "tool", "gpt"), texts, strict=True))

    _, (tools, messages) = calls({"conversations": spoken, "tools": json.dumps(TOOLS)})

    assert (tools, messages[3]) == (None, user(answer))
    assert [message["content"] for message in messages] == texts


def test_fields_that_mask_nothing_are_no_reason_to_refuse():
    asked = ASKED | {"pii_mask": [[0, 4]]}
    reply = said("x", weight_version=3, masked_text="*", train_detail=[])

    (incoming,) = read({"messages": [asked, reply]})

    assert incoming.unread == {
        f"a message's {n}" for n in ("pii_mask", "weight_version", "masked_text")
    }


def test_what_no_record_will_hold_is_named():
    reply = said([{"type": "text", "text": "Noon.", "score": 1}])
    messages = [ASKED | {"country": "FR"}, reply, user("Thanks.")]

    (incoming,) = read({"messages": messages, "source": "chat", "blank": "", "reward": 1})

    unread = {"source", "a message's country", "what follows the last trained reply"}
    assert incoming.unread == unread | {"a text part's score"}


def test_a_pair_is_refused_as_one():
    with pytest.raises(ValueError, match="a pair of chosen and rejected is not read"):
        read({"prompt": [ASKED], "chosen": [said("Noon.")], "rejected": [said("Never.")]})


@pytest.mark.parametrize(
    ("reply", "more", "cause"),
    [
        (said("x", train_detail=[{"train": False}]), {}, "has train_detail, a mask that cannot"),
        (said([{"type": "text", "text": "x", "train": False}]), {}, "has train, a mask"),
        (said("x", loss_scale=2), {}, "has loss_scale, a mask"),
        (said([{"type": "image"}]), {}, "type 'image' with the fields type,"),
        (said("x", loss_weight=0.5), {}, "the loss_weight of message 2 must be 0 or 1"),
        (said("x"), {"loss_mask": [0, 0, 1]}, "a 0 or a 1 for each message"),
        (said([{"type": "text", "body": "x"}]), {}, "type 'text' with the fields type, body"),
        (said([{"type": "redacted_thinking"}]), {}, "'redacted_thinking' block has no form"),
        (said(None, action="look"), {}, "message 2 has no content, and action cannot be read"),
        (said(None, tool_calls=[{"name": "f", "args": {}}]), {}, "has args, which cannot"),
        (
            {"from": "function_call", "value": "tide()"},
            {},
            "names no function: its text is not JSON",
        ),
        (said("x"), {"tools": str(TOOLS)}, "tools must be a list, and its text is not JSON"),
        (said("Wait.", toolCalls=[CALL]), {}, "has toolcalls, which cannot be read"),
        (said("Wait.", function_calls="tide()"), {}, "has function_calls, which cannot be read"),
        (said("", tool_calls=[BARE | {"function": {"name": "tide"}}]), {}, "outside its function"),
        (BLOCKS[1] | {"tool_calls": [CALL]}, {}, "tool_calls beside Anthropic's blocks"),
        (said("x"), {"images": ["a.png"]}, "images beside the messages cannot be read"),
        (said("x"), {"kto_tag": False}, "a reply to avoid"),
        (said("x"), {"label": False}, "a reply to avoid"),
    ],
)
def test_what_would_be_misread_is_refused(reply, more, cause):
    with pytest.raises(ValueError, match=cause):
        read({"messages": [ASKED, reply]} | more)
