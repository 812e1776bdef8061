"""The formats that hold conversations: `openai`, `trl-chat`, `dpo` and `atif`."""

import json
import re
from contextlib import closing, suppress

import pytest
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

import tokentape
from tests.support import vocabularies
from tests.support.data_sets import ASKED, CALL, TOOLS, as_text, delegating, exported, said, write
from tests.support.draws import A, B, draw
from tests.support.exports import Store, index_of, manifest_of, rows_of
from tests.support.toy import user
from tokentape.capture_store.database import Database
from tokentape.capture_store.trajectories import set_labels
from tokentape.cli.output import CommandError
from tokentape.model.exchange import Document, Protocol
from tokentape.model.messages import REASONING_FIELDS, calls_of
from tokentape.tokenization.templates.conversation import Conversation
from tokentape.tokenization.templates.jinja import JinjaFormat

IMAGE = user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}])


@pytest.fixture
def other(tmp_path):
    url = f"sqlite:///{tmp_path}/other/data/tokentape.db"
    with closing(Database(url)) as database:
        yield Store(database, url, tmp_path / "other")


def answer(text, asked=ASKED, **fields):
    request = {"messages": [asked], "tools": TOOLS}
    return draw(*A, request=request, reply=text if isinstance(text, dict) else said(text), **fields)


def apply(template, messages, **arguments):
    tokens = {"bos_token": "", "eos_token": ""}
    return render_jinja_template([messages], chat_template=template, **tokens, **arguments)[0][0]


def thoughts_in(template, reply):
    """Count them as the template alone prints them. Newer transformers add names to a message."""
    calls = [c | {"function": c["function"] | {"arguments": {}}} for c in calls_of(reply)]
    messages = [ASKED, reply | ({"tool_calls": calls} if calls else {})]
    asked = Conversation(messages, TOOLS, {"bos_token": "", "eos_token": ""}, False)
    return JinjaFormat(template).render(asked).count("Look it up.")


def test_every_template_that_prints_reasoning_prints_that_of_an_openai_row_once(sqlite_store):
    replies = [said("Noon."), said("", tool_calls=[CALL]), said("Wait.", tool_calls=[CALL])]
    for number, reply in enumerate(replies):
        sqlite_store.add(str(number), answer(reply | {"reasoning": "Look it up."}))
    written = [row["messages"][1] for row in exported(sqlite_store, "openai")]
    keeping = [set(), set(), set()]

    for path in vocabularies.trl_templates():
        if not re.search(r"\W(reasoning(_content)?|thinking)\W", template := path.read_text()):
            continue
        for bare, ours, names in zip(replies, written, keeping, strict=True):
            spellings = (bare | {name: "Look it up."} for name in REASONING_FIELDS)
            with suppress(TemplateError, TypeError):
                names.update(
                    [path.stem] if any(thoughts_in(template, s) for s in spellings) else []
                )
            if path.stem in names:
                # Beside a call and a text, `thinking` is left empty, or gpt-oss's would raise.
                is_lost = ours["thinking"] == "" and "reasoning_content" not in template
                assert thoughts_in(template, ours) == (0 if is_lost else 1), (path.stem, ours)

    common = {"qwen3", "qwen3_5_think", "qwen3_6", "glm4moe"}
    assert keeping[0] >= common | {"gptoss"} and keeping[1] >= common | {"gptoss", "gemma4"}
    assert keeping[2] >= common and all(reply["reasoning"] == "Look it up." for reply in written)


def test_templates_take_pairs_and_chats_with_calls_as_they_are(sqlite_store):
    opening = [{"role": role, "content": f"From the {role}."} for role in ("system", "developer")]
    request = {"messages": [*opening, user([{"type": "text", "text": "When?"}])], "tools": TOOLS}
    calling = said(None, reasoning="Look it up.", tool_calls=[CALL])
    for name, reward, reply in (("a", 1, calling), ("b", 0, calling | {"content": "Wait."})):
        sqlite_store.add(name, draw(*A, request=request, reply=reply), group="g", reward=reward)

    (pair,), chats = exported(sqlite_store, "dpo"), exported(sqlite_store, "trl-chat")

    sides = [pair["prompt"] + pair[side] for side in ("chosen", "rejected")]
    assert [[*side[:-1], side[-1] | {"weight": 1}] for side in sides] == [
        c["messages"] for c in chats
    ]
    assert [chat["tools"] for chat in chats] == [pair["tools"]] * 2
    for name in ("qwen3", "qwen3_5_think", "gptoss", "glm4moe"):
        template, tools = vocabularies.template(name), json.loads(pair["tools"])
        chosen, rejected = (apply(template, side, tools=tools) for side in sides)
        for text in ("the developer.", "When?", "Look it up.", "Brest", "The tide in a port"):
            assert text in chosen, name
        assert '\\"' not in chosen and "Wait." in rejected


def test_imported_sides_make_a_pair_with_their_reasoning_once(sqlite_store, tmp_path):
    replies = said("Never."), said("<think>Hm.</think>Noon.", reasoning="Hm.")
    sides = [
        {"prompt": [ASKED], "completion": [reply], "group": "g", "reward": reward}
        for reward, reply in enumerate(replies)
    ]
    sqlite_store.command("import", write(tmp_path / "in.jsonl", *sides))

    (pair,) = exported(sqlite_store, "dpo")

    text = apply(vocabularies.template("qwen3"), pair["prompt"] + pair["chosen"])
    assert text.endswith("assistant\n<think>\nHm.\n</think>\n\nNoon.<|im_end|>\n")
    assert pair["rejected"] == [replies[0]]


def pairs(rows):
    return [(row["chosen_trajectory_id"], row["trajectory_id"]) for row in rows]


def test_each_rollout_is_paired_with_the_best_of_its_prompt_or_says_why_not(sqlite_store):
    cut = {"generation": {"finish_reason": "length"}}
    members = {
        "low": ([answer("Never.")], 0, {}),
        "best": ([answer("Noon.")], 2, {}),
        "middle": ([answer("No", **cut)], 1, {}),
        "tie": ([answer("Twelve.")], 2, {"equal_rewards": 1}),
        "echo": ([answer("Noon.")], 1, {"same_replies": 1}),
        "cut": ([answer("At", **cut)], 3, {"cut_short": 1}),
        "alone": ([answer("Hi.", user("Hello"))], 0, {"other_prompt": 1}),
        "split": (
            [answer("One."), answer("Two.", sampling={"seed": 1})],
            9,
            {"several_conversations": 1},
        ),
        "seen": ([answer("A port.", IMAGE)], 9, {"images": 1}),
        "unscored": ([answer("Soon.")], None, {"no_reward": 1}),
    }
    for name, (calls, reward, _) in members.items():
        sqlite_store.add(name, *calls, group="g", reward=reward)
    sqlite_store.add("loose", answer("Soon."), reward=5)
    sqlite_store.add("later", answer("Soon."), run="other", group="g", reward=5)

    run = sqlite_store.export("--format=dpo")

    rows = rows_of(run)
    assert pairs(rows) == [("best", "low"), ("best", "middle")]
    assert [
        rows[0][name] for name in ("prompt", "chosen", "rejected", "chosen_reward", "reward")
    ] == [*([ASKED], [said("Noon.")], [said("Never.")], 2, 0)]
    assert {entry["trajectory_id"]: entry["left_out"] for entry in index_of(run)} == {
        **{name: why for name, (_, _, why) in members.items()},
        **{"loose": {"no_group": 1}, "later": {"other_prompt": 1}},
    }
    assert pairs(exported(sqlite_store, "dpo", "--max-reward=1")) == [("echo", "low")]


def test_a_cursor_writes_a_pair_again_when_its_group_changes(store, tape_on_each_db):
    def night():
        run = store.export("--format=dpo", "--cursor=c")
        return run and pairs(rows_of(run))

    store.add("a", answer("A."), group="g", reward=0)
    store.add("b", answer("B."), group="g", reward=1)
    assert (night(), night()) == ([("b", "a")], None)
    store.add("c", answer("C."), group="g", reward=2)
    assert sorted(night()) == [("c", "a"), ("c", "b")]
    with store.database.writing() as write:
        set_labels(write, "c", {"group": "h"})
    assert night() == [("b", "a")]
    tape_on_each_db.delete("/api/v1/trajectories/b")
    assert (night(), night()) == ([], None)


def test_rest_a_batch_and_the_library_give_the_same_pairs(sqlite_store, tape):
    for reward, name in enumerate("abc"):
        sqlite_store.add(name, answer(name), run="r", group="g", reward=reward)
    rows = exported(sqlite_store, "dpo")

    with tokentape.Client(tape.url) as client:
        client.update_group("g", run="r", size=3)
        batch = client.batch("1", run="r", groups=1, format="dpo")
        first = tape.api("/records", format="dpo", limit=1)
        second = tape.api("/records", format="dpo", cursor=first["next_cursor"])
        group = tokentape.TrajectoryGroup([client.trajectory(name) for name in "abc"])
        client.update("a", reward=9)
        again = tape.api("/batches/1/rows", format="dpo")["data"]

    assert pairs(rows) == [("c", "a"), ("c", "b")] == pairs(group.to_rows("dpo"))
    assert list(batch.rows) == again == first["data"] + second["data"] == rows


def test_atif_has_the_ids_and_the_sub_agents(sqlite_store):
    sqlite_store.add("a", *delegating(), run="r", reward=0.5)
    sqlite_store.add("seen", answer("A port.", IMAGE))

    run = sqlite_store.export("--format=atif")

    (document,) = rows_of(run)
    system, asked, calling, last = document["steps"]
    (child,) = document["subagent_trajectories"]
    assert [step["source"] for step in (system, asked, calling, last)] == [
        *("system", "user", "agent", "agent")
    ]
    assert calling["tool_calls"][0]["arguments"] == {"task": "Find the tide."}
    assert calling["observation"]["results"] == [
        {
            "source_call_id": "c1",
            "content": "12:10",
            "subagent_trajectory_ref": [{"trajectory_id": child["trajectory_id"]}],
        }
    ]
    assert (calling["reasoning_content"], child["steps"][1]["message"]) == ("Ask.", "12:10")
    assert [last["metrics"][name] for name in ("prompt_token_ids", "completion_token_ids")] == [*B]
    assert last["metrics"]["logprobs"] == [-0.5, -0.5]
    assert document["extra"]["tokentape"]["reward"] == 0.5
    assert manifest_of(run)["left_out"] == {"images": 1}


def comparable(rows, *ignored):
    def without(value):
        if isinstance(value, dict):
            return {k: without(v) for k, v in value.items() if k not in ("revision", *ignored)}
        return list(map(without, value)) if isinstance(value, list) else value

    return sorted(without(rows), key=lambda row: row["trajectory_id"])


@pytest.mark.parametrize("format", ["openai", "trl-chat", "exchanges", "atif"])
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_what_is_written_comes_back_the_same(sqlite_store, other, tmp_path, format, suffix):
    labels = {"run": "r", "group": "g", "reward": 0.5, "metadata": {"task": {"é": None}}}
    branch = {
        "request": {
            "messages": [*delegating()[2].request["messages"], user("Quick!")],
            "tools": TOOLS,
        }
    }
    sqlite_store.add(
        "a", *delegating(), draw([*B[0], 1, 12, 3], [23, 2], **branch, reply=said("Now.")), **labels
    )
    sqlite_store.add("b", answer(said("Noon.", reasoning="Hm.")), metrics={"ok": True})
    rows = exported(sqlite_store, format)
    # The others have values of several types in one field, which a table holds as text.
    held = rows if suffix == "jsonl" or format == "openai" else map(as_text, rows)
    file = write(tmp_path / f"in.{suffix}", *held)

    printed = other.command("import", file)

    assert printed == "Imported 5 calls of 2 trajectories.\n"
    assert comparable(exported(other, format)) == comparable(rows)
    if format in ("exchanges", "atif"):
        ours, theirs = (exported(store, "verl") for store in (sqlite_store, other))
        assert len(ours) == 4 and comparable(ours, "id") == comparable(theirs, "id")
    for store in (other, sqlite_store):
        assert store.command("import", file).endswith(" 5 were there already.\n")


@pytest.mark.parametrize("format", ["openai", "exchanges"])
def test_a_captured_image_comes_back(sqlite_store, other, tmp_path, format):
    sqlite_store.add("a", answer("A port.", IMAGE))
    rows = exported(sqlite_store, format)

    other.command("import", write(tmp_path / "in.jsonl", *rows))

    assert comparable(exported(other, format)) == comparable(rows)
    assert exported(other, "openai")[0]["messages"][0] == IMAGE


def foreign(*steps, **more):
    numbered = [{"step_id": n} | step for n, step in enumerate(steps, 1)]
    agent = {"name": "terminus", "version": "2", "model_name": "m"}
    return {
        "schema_version": "ATIF-v1.6",
        "session_id": "s",
        "agent": agent,
        "steps": numbered,
    } | more


def step(source, message, **more):
    return {"source": source, "message": message} | more


def test_another_agents_atif_trains_only_what_its_model_wrote_in_a_known_context(
    sqlite_store, tmp_path
):
    boundary = {"context_management": {"type": "compaction", "boundary": "replace"}}
    document = foreign(
        step("user", "Go"),
        step(
            "agent", "Copied", is_copied_context=True, observation={"results": [{"content": "$"}]}
        ),
        step("agent", "Mine"),
        step("system", "Summarized", extra=boundary),
        step("user", "Go on"),
        step("agent", "Unknown"),
    )

    printed = sqlite_store.command("import", write(tmp_path / "in.json", document))

    (row,) = exported(sqlite_store, "openai")
    assert (row["trajectory_id"], row["model"]) == ("s", "m")
    assert row["messages"] == [
        user("Go"),
        said("Copied", weight=0),
        user("$"),
        said("Mine", weight=1),
    ]
    assert "Not read: agent steps whose context is not known (1 line)." in printed


def test_labels_beside_a_documents_fields_are_read_and_others_named(sqlite_store, tmp_path):
    document = foreign(step("user", "Go"), step("agent", "x"), reward=1, group="g", task="t")

    printed = sqlite_store.command("import", write(tmp_path / "in.json", document))

    (row,) = exported(sqlite_store, "openai")
    assert (row["reward"], row["group"]) == (1, "g") and "Not read: task (1 line)." in printed
    document["steps"][1]["timestamp"] = "noon"
    with pytest.raises(CommandError, match="line 1: in the timestamp of step 2, 'noon' is not"):
        sqlite_store.command("import", write(tmp_path / "in.json", document))


def test_sub_agents_among_an_agents_steps_are_conversations_of_their_own(sqlite_store, tmp_path):
    one, two, unnamed = ({"is_sidechain": True, "agent_id": name} for name in ("1", "2", None))
    document = foreign(
        step("user", "Go", extra={"is_sidechain": False}),
        *(step("user", f"Do {own['agent_id']}", extra=own) for own in (one, two, unnamed)),
        *(step("agent", f"Did {own['agent_id']}", extra=own) for own in (one, two, unnamed)),
        step("agent", "Done"),
    )

    printed = sqlite_store.command("import", write(tmp_path / "in.json", document))

    texts = [[m["content"] for m in row["messages"]] for row in exported(sqlite_store, "openai")]
    assert sorted(texts) == [["Do 1", "Did 1"], ["Do 2", "Did 2"], ["Go", "Done"]]
    assert "agent steps whose context is not known" in printed


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"completion_tokens": 3}, "the token ids of step 2 disagree with its counts"),
        ({"logprobs": [-1.0]}, "the token ids of step 2 disagree with its counts"),
        ({"completion_token_ids": [1.5]}, "in step 2, token ids must be"),
    ],
)
def test_atif_with_doubtful_ids_is_refused(sqlite_store, tmp_path, fields, cause):
    metrics = {"prompt_token_ids": [1], "completion_token_ids": [20, 2]} | fields
    document = foreign(step("user", "Go"), step("agent", "x", metrics=metrics))

    with pytest.raises(CommandError, match=f"line 1: {cause}"):
        sqlite_store.command("import", write(tmp_path / "in.json", document))


@pytest.mark.parametrize("ours", [{"stop_tokens": -1}, {"weight_versions": [7]}, {"sampling": 1}])
def test_atif_with_wrong_fields_of_ours_is_refused(sqlite_store, tmp_path, ours):
    metrics = {"prompt_token_ids": [1], "completion_token_ids": [20, 2]}
    reply = step("agent", "x", metrics=metrics, extra={"tokentape": ours})

    with pytest.raises(CommandError, match=f"line 1: the {next(iter(ours))} of step 2"):
        sqlite_store.command(
            "import", write(tmp_path / "a.json", foreign(step("user", "Go"), reply))
        )


@pytest.mark.parametrize(
    ("protocol", "usage"),
    [
        (Protocol.CHAT, {"prompt_tokens": 7, "completion_tokens": 3}),
        (Protocol.CHAT, {"prompt_tokens": 7, "completion_tokens": 1, "total_tokens": 10}),
        (Protocol.MESSAGES, {"input_tokens": 2, "cache_read_input_tokens": 5, "output_tokens": 3}),
        (Protocol.RESPONSES, {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}),
    ],
)
def test_a_call_without_ids_is_as_long_as_its_usage_says(sqlite_store, protocol, usage):
    no_ids = dict.fromkeys(("prompt_token_ids", "token_ids", "logprobs"))
    fields = {"protocol": protocol, "response_body": Document.of({"usage": usage})}
    fields |= {"chat_body": Document.of({"messages": [ASKED]}), "generation": no_ids}
    sqlite_store.add("t", answer("Noon.", **fields))

    (row,) = exported(sqlite_store, "atif", "--max-tokens=10")
    shorter = sqlite_store.export("--format=openai", "--max-tokens=9")

    said = usage.get("completion_tokens", 3)
    assert row["steps"][-1]["metrics"] == {"prompt_tokens": 7, "completion_tokens": said}
    assert manifest_of(shorter)["left_out"] == {"too_long": 1}


def test_replies_that_differ_only_in_a_think_block_are_a_pair(sqlite_store):
    for reward, thought in enumerate(("Hm", "So")):
        sqlite_store.add(thought, answer(f"<think>{thought}</think>\n42"), group="g", reward=reward)

    (row,) = exported(sqlite_store, "dpo")

    assert "So" in json.dumps(row["chosen"]) and "Hm" in json.dumps(row["rejected"])


def test_no_reply_is_trained_under_template_arguments_that_came_later(sqlite_store):
    messages = [ASKED, said("Noon."), user("And?")]
    for end, thinks in ((1, False), (3, True)):
        request = {"messages": messages[:end], "chat_template_kwargs": {"enable_thinking": thinks}}
        sqlite_store.add("t", draw(*(A, B)[thinks], request=request, reply=said("Noon.")))

    rows = exported(sqlite_store, "trl-chat")

    assert [row["chat_template_kwargs"]["enable_thinking"] for row in rows] == [False, True]
    assert [m.get("weight") for m in rows[1]["messages"]] == [None, 0, None, 1]
    assert len(exported(sqlite_store, "openai")) == 1


def test_rows_have_the_template_arguments_that_the_engine_read(sqlite_store):
    request = {"messages": [ASKED], "thinking": {"type": "disabled"}}
    sqlite_store.add("t", draw(*A, request=request, reply=said("Noon."), engine="sglang"))

    (row,), (document,) = (exported(sqlite_store, format) for format in ("trl-chat", "atif"))

    assert row["chat_template_kwargs"] == {"thinking": False, "enable_thinking": False}
    assert document["agent"]["extra"]["tokentape"] == {
        "chat_template_kwargs": row["chat_template_kwargs"]
    }


LOOK = {"type": "function", "function": {"name": "look", "description": "Looks."}}


@pytest.mark.parametrize("format", ["openai", "trl-chat"])
@pytest.mark.parametrize(
    ("before", "after", "rows"), [([], None, 1), ([LOOK], [dict(reversed(LOOK.items()))], 2)]
)
def test_tools_begin_a_new_row_if_they_are_spelled_otherwise(
    sqlite_store, format, before, after, rows
):
    messages = [ASKED, said("Noon."), user("And?")]
    first = draw(*A, request={"messages": messages[:1], "tools": before}, reply=said("Noon."))
    second = draw(*B, request={"messages": messages, "tools": after}, reply=said("No more."))
    sqlite_store.add("t", first, second)

    assert len(exported(sqlite_store, format)) == rows


def test_a_part_that_is_no_medium_is_not_counted_under_images(sqlite_store):
    sqlite_store.add("t", answer("Noon.", user([{"type": "thinking", "thinking": "Hm"}])))

    assert manifest_of(sqlite_store.export("--format=trl-chat"))["left_out"] == {"no_chat_form": 1}
