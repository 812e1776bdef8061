import json

import numpy as np
import pytest

from tests.support import toy_tokenizer
from tests.support.draws import A, B, draw
from tests.support.exports import command, manifest_of, rows_of
from tests.support.toy import tool_call, user
from tokentape.capture_store.schema import tombstones
from tokentape.capture_store.trajectories import delete_trajectories
from tokentape.cli.output import CommandError

CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        user("Wetter in Köln?"),
        {"role": "assistant", "content": None, "tool_calls": [tool_call("c1")], "weight": 0},
        {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
        {"role": "assistant", "content": "It rains.", "weight": 1},
        user("Thanks"),
        {"role": "assistant", "content": "Welcome.", "weight": 1},
    ],
    "tools": [{"type": "function", "function": {"name": "look"}}],
}


@pytest.fixture
def jsonl(tmp_path):
    def write(*rows):
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        (tmp_path / "in.jsonl").write_text("\n".join(lines))
        return tmp_path / "in.jsonl"

    return write


def exported(store, format, *options):
    rows = rows_of(store.export(f"--format={format}", "--file-type=jsonl", *options))
    return [row | {"revision": None} for row in rows]


def test_a_dump_carries_a_store_to_another_without_loss(store, tmp_path, upstream, start_tape):
    source = tmp_path / "source"
    tape = start_tape(upstream=upstream.url, data_dir=source)
    messages = [user("NUL \0 and half \ud83d")]
    first = tape.chat(messages, temperature=0.5)
    tape.chat([*messages, first.json()["choices"][0]["message"], user("More")], stream=True)
    tape.label(first, reward=0, metrics={"passed": False}, metadata={"task": {"level": 2}})
    body = {"model": "policy", "max_tokens": 9, "messages": [user("Go")]}
    tape.post("/r/r/g/g/t/claude/v1/messages", json=body)
    upstream.answer = lambda _, reply: reply.send(b"\xff no JSON", 500)
    tape.chat([user("Go")], "/t/failed")
    tape.label("no-calls", finished=True)
    command("export", tmp_path / "dump", "--format=exchanges", f"--data-dir={source}")
    (dump,) = tmp_path.glob("dump/*/*.jsonl")

    assert store.command("import", dump) == "Imported 4 calls of 4 trajectories.\n"

    for format in ("exchanges", "records"):
        original = tape.api("/records", format=format)["data"]
        by_id = {row["trajectory_id"]: row | {"revision": None} for row in original}
        assert {row["trajectory_id"]: row for row in exported(store, format)} == by_id
    store.export("--cursor=c", "--idle=0")
    assert "4 were there already" in store.command("import", dump)
    assert store.export("--cursor=c", "--idle=0") is None


def test_a_dump_keeps_logprobs_that_json_cannot_spell(sqlite_store, jsonl):
    odd = {"logprobs": np.array([np.nan, -np.inf, -0.1])}
    sqlite_store.add("a", draw(*A, generation=odd))
    (row,) = exported(sqlite_store, "exchanges")
    row["exchanges"][0]["id"] = "copy"

    sqlite_store.command("import", jsonl(row | {"trajectory_id": "b"}))

    _, copy = exported(sqlite_store, "exchanges")
    assert copy["exchanges"][0]["generations"][0]["logprobs"] == [None, "-Infinity", -0.1]


def test_chat_lines_come_back_as_they_went_in_and_only_once(store, jsonl):
    file = jsonl(CHAT | {"reward": 1}, CHAT | {"reward": 0, "model": "own"}, CHAT | {"reward": 0.5})

    for _ in range(2):
        store.command("import", file, "--model=teacher", "--run=sft")

    rows = exported(store, "openai")
    assert [{name: row[name] for name in CHAT} for row in rows] == [CHAT] * 3
    assert [(row["model"], row["run"], row["reward"]) for row in rows] == [
        ("teacher", "sft", 1),
        ("own", "sft", 0),
        ("teacher", "sft", 0.5),
    ]
    assert exported(store, "trl-grpo", "--model=teacher") == []


def test_a_chat_file_saved_another_way_is_the_same_trajectory(sqlite_store, jsonl):
    sqlite_store.command("import", file := jsonl(CHAT))
    messages = [{key.title(): value for key, value in m.items()} for m in CHAT["messages"]]
    respelled = [{"Tools": CHAT["tools"], "Messages": messages, "reward": None}]
    file.write_text(json.dumps(respelled, indent=2), "utf-16", newline="\r\n")

    assert "Imported 0 calls of 1 trajectory. 2 were" in sqlite_store.command("import", file)


def test_chat_lines_are_rendered_for_sft_and_kept_out_of_rl(sqlite_store, jsonl, tmp_path):
    given = {"role": "assistant", "content": "xy", "weight": 0}
    messages = [user("q"), given, user("r"), {"role": "assistant", "content": "z"}]
    sqlite_store.command("import", jsonl({"messages": messages}))
    printed = sqlite_store.command("export", tmp_path / "early", "--format=trl-sft")
    assert "Wrote 0 rows" in printed and "--tokenizer" in printed
    tokenizer = f"--tokenizer={toy_tokenizer.save(tmp_path / 'tokenizer')}"

    (row,) = exported(sqlite_store, "trl-sft", tokenizer)

    assert row["input_ids"] == B[0] + B[1]
    assert row["labels"] == [-100] * len(B[0]) + B[1]
    assert "1 inexact" in sqlite_store.command("export", tmp_path, "--format=verl", tokenizer)


def test_the_text_of_a_captured_trajectory_adds_no_calls(sqlite_store, tape):
    tape.chat([user("Go")], "/t/a")

    (file,) = sqlite_store.export("--format=openai").glob("*.jsonl")
    sqlite_store.command("import", file)

    assert len(tape.exchanges("a")) == 1


def test_a_deleted_trajectory_can_be_imported_again(store, tape_on_each_db):
    tape = tape_on_each_db
    tape.chat([user("Go")], "/t/a")
    before = tape.exchanges("a")
    (file,) = store.export("--format=exchanges").glob("*.jsonl")
    tape.delete("/api/v1/trajectories/a")

    answer = tape.post("/api/v1/import", content=file.read_bytes())

    assert answer.json() == {"trajectories": 1, "exchanges": 1, "already_stored": 0}
    assert tape.exchanges("a") == before


def test_one_bad_line_imports_nothing_and_is_named(sqlite_store, jsonl, tape):
    for line, message in [
        ('{"messages": [', "this is not JSON"),
        ("3", "expected a JSON object"),
        ({"prompt": "Go"}, 'expected "messages"'),
        ({"messages": "Go"}, "messages must be a list"),
        ({"messages": [user("Go")]}, "there is no assistant message"),
        ({"messages": [{"from": "narrator"}]}, "message 1 needs a role"),
        (CHAT | {"reward": "good"}, "the reward 'good' must be a finite number"),
        (CHAT | {"trajectory_id": "a/b"}, "the trajectory name 'a/b'"),
        (CHAT | {"metrics": {"loss": float("nan")}}, "metrics holds nan"),
        ({"messages": [{"role": "user", "text": "Go"}]}, "message 1 has no content"),
        ({"messages": [user("Go") | {"weight": "0"}]}, "the weight of message 1 must be 0 or 1"),
        (CHAT | {"model": 4}, "model must be text"),
        (CHAT | {"tools": "look"}, "tools must be a list"),
        ({"trajectory_id": "a", "exchanges": [{}]}, "an exchange lacks the field"),
    ]:
        file = jsonl(CHAT, "", line)
        with pytest.raises(CommandError, match=f"in.jsonl: line 3: {message}"):
            sqlite_store.command("import", file)
        answer = tape.post("/api/v1/import", content=file.read_bytes())
        assert answer.status_code == 400
        assert f"line 3: {message}" in answer.json()["error"]["message"]

    assert tape.trajectories() == []


def test_an_object_of_an_array_on_one_line_is_named_by_its_number(sqlite_store, jsonl):
    with pytest.raises(CommandError, match="line 1, object 3: messages must be a list"):
        sqlite_store.command("import", jsonl([CHAT, CHAT, {"messages": 1}]))


def edited(place, **fields):
    messages = [m | fields if n == place else m for n, m in enumerate(CHAT["messages"])]
    return CHAT | {"messages": messages}


def test_a_chat_that_differs_from_the_stored_one_is_named(store, jsonl):
    others = [edited(6, content="Bye."), edited(0, content="Be long."), edited(4, weight=0)]
    others += [edited(6, weight=0), CHAT | {"tools": []}, CHAT | {"model": "other"}]

    names = [{"trajectory_id": f"t{n}", "model": "m"} for n in range(len(others))]
    store.command("import", jsonl(*(named | CHAT for named in names)))

    printed = store.command("import", jsonl(*map(dict.__or__, names, others)))

    for n in range(len(others)):
        assert f"line {n + 1} differs from the stored trajectory 't{n}'" in printed
    assert "already" not in printed


@pytest.mark.parametrize(
    ("stored", "given"),
    [
        (CHAT, edited(6, reasoning_content="Hm.")),
        (CHAT, edited(4, content="<think>Hm.</think>It rains.")),
        (edited(4, reasoning="Hm."), CHAT),
        (edited(6, thinking="Hm."), edited(6, thinking="So.")),
        (CHAT, edited(1, name="Ann")),
        (CHAT, CHAT | {"chat_template_kwargs": {"enable_thinking": False}}),
    ],
)
def test_other_reasoning_names_or_template_arguments_differ_too(sqlite_store, jsonl, stored, given):
    sqlite_store.command("import", jsonl(stored | {"trajectory_id": "a"}))

    printed = sqlite_store.command("import", jsonl(given | {"trajectory_id": "a"}))

    assert "line 1 differs from the stored trajectory 'a'" in printed
    assert len(exported(sqlite_store, "exchanges")[0]["exchanges"]) > 2


def test_the_conversations_of_a_trajectory_may_come_one_at_a_time(sqlite_store, tape):
    chats = [CHAT | {"trajectory_id": "a"}, edited(1, content="Bonn?") | {"trajectory_id": "a"}]

    answers = [tape.post("/api/v1/import", json=c | {"reward": 1}).json() for c in chats * 2]

    assert [(a["exchanges"], a["already_stored"], "differing" in a) for a in answers] == [
        *((2, 0, False), (2, 0, True), (0, 2, False), (0, 2, False))
    ]
    rows = exported(sqlite_store, "openai")
    assert [row["messages"][1] for row in rows] == [chat["messages"][1] for chat in chats]


def test_a_chat_may_grow_and_have_further_conversations(sqlite_store, jsonl):
    short, other = CHAT | {"messages": CHAT["messages"][:5]}, edited(1, content="Bonn?")
    sqlite_store.command("import", jsonl(short | {"trajectory_id": "a"}))

    printed = sqlite_store.command(
        "import", jsonl(*(c | {"trajectory_id": "a"} for c in (other, CHAT)))
    )

    assert printed == "Imported 3 calls of 1 trajectory. 1 were there already.\n"


def test_a_dump_or_a_text_that_differs_from_captured_calls_is_named(sqlite_store, tape):
    tape.chat([user("Go")], "/t/a")
    (dump,), (chat,) = (exported(sqlite_store, format) for format in ("exchanges", "openai"))
    same = {"trajectories": 1, "exchanges": 0, "already_stored": 1}
    assert [tape.post("/api/v1/import", json=row).json() for row in (dump, chat)] == [same] * 2
    dump["exchanges"][0]["generations"][0]["token_ids"][0] += 1
    asked, reply = chat["messages"]
    texts = [user("Stop"), reply], [asked, reply | {"reasoning_content": "Hm."}]

    for row in (dump, *(chat | {"messages": messages} for messages in texts)):
        answer = tape.post("/api/v1/import", json=row).json()

        assert answer == same | {"already_stored": 0, "differing": {"line 1": "a"}}


HO = {"role": "assistant", "content": "Ho"}
FIRST = {"trajectory_id": "a", "model": "policy", "messages": [user("Hi"), HO], "reward": 1}


def forget(store, name):
    """As if the store had never had it."""
    with store.database.writing() as write:
        delete_trajectories(write, [name])
        write.connection.execute(tombstones.delete())


def rewards_by_run(store):
    return {row["run"]: row["reward"] for row in exported(store, "trl-chat")}


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(
    ("stored", "rewards"), [(None, {"s2": 2}), (2, {"s2": 2}), (1, {None: 1, "s2": 2})]
)
def test_a_run_takes_over_a_chat_without_one_only_if_no_reward_is_lost(
    sqlite_store, jsonl, stored, rewards, together
):
    lines = FIRST | {"reward": stored}, FIRST | {"reward": 2, "run": "s2"}

    for file in [lines] if together else zip(lines):
        printed = sqlite_store.command("import", jsonl(*file))

    assert rewards_by_run(sqlite_store) == rewards
    assert f"of {len(rewards) if together else 1} trajector" in printed


LONGER = [user("Hi"), HO, user("On"), HO]


@pytest.mark.parametrize(
    ("messages", "rewards"),
    [
        (LONGER, {"s2": 1}),
        (LONGER[:2], {None: 1, "s2": None}),
        ([*LONGER[:3], HO | {"content": "No"}], {None: 1, "s2": None}),
    ],
)
def test_a_line_without_a_reward_keeps_that_of_the_same_chat(
    sqlite_store, jsonl, messages, rewards
):
    sqlite_store.command("import", jsonl(FIRST | {"messages": LONGER}))
    line = FIRST | {"reward": None, "run": "s2", "messages": messages}

    sqlite_store.command("import", jsonl(line))

    assert rewards_by_run(sqlite_store) == rewards


def test_a_file_whose_run_takes_over_its_own_line_adds_nothing_again(sqlite_store, jsonl):
    file = jsonl(FIRST, FIRST | {"run": "s1"}, FIRST | {"run": "s2"})

    for _ in range(2):
        sqlite_store.command("import", file)

    assert rewards_by_run(sqlite_store) == {"s1": 1, "s2": 1}


def test_a_dump_with_other_calls_takes_over_no_finished_trajectory(sqlite_store, jsonl):
    sqlite_store.add(
        "a", draw(*B, request={"messages": [user("On")]}, reply=HO), reward=1, run="s2"
    )
    dump = exported(sqlite_store, "exchanges")
    forget(sqlite_store, "a")
    sqlite_store.command("import", jsonl(FIRST))

    sqlite_store.command("import", jsonl(*dump))

    assert rewards_by_run(sqlite_store) == {None: 1, "s2": 1}


def test_a_chat_is_not_stored_again_beside_its_dump_in_a_second_run(sqlite_store, jsonl):
    sqlite_store.command("import", jsonl(line := FIRST | {"run": "s2"}))
    dump = exported(sqlite_store, "exchanges")
    forget(sqlite_store, "a")
    sqlite_store.command("import", jsonl(FIRST | {"run": "s1", "model": "other"}))
    sqlite_store.command("import", jsonl(*dump))

    sqlite_store.command("import", jsonl(line))

    assert [len(row["exchanges"]) for row in exported(sqlite_store, "exchanges")] == [1, 1]


def test_a_chat_that_came_through_a_dump_can_still_be_made_longer(sqlite_store, jsonl):
    sqlite_store.command("import", jsonl(FIRST))
    dump = exported(sqlite_store, "exchanges")
    forget(sqlite_store, "a")
    sqlite_store.command("import", jsonl(*dump))
    longer = FIRST | {"messages": [*FIRST["messages"], user("On"), HO]}

    sqlite_store.command("import", jsonl(longer))

    assert [len(row["messages"]) for row in exported(sqlite_store, "openai")] == [4]


def test_only_one_run_takes_over_a_trajectory(sqlite_store, jsonl):
    sqlite_store.command("import", jsonl(FIRST))

    sqlite_store.command("import", jsonl(*(FIRST | {"run": f"s{n}", "reward": n} for n in (1, 2))))

    assert rewards_by_run(sqlite_store) == {"s1": 1, "s2": 2}


def test_another_runs_reward_does_not_replace_that_of_a_trajectory_without_a_run(
    sqlite_store, jsonl
):
    chats = CHAT | {"trajectory_id": "a", "reward": 1}, CHAT | {"trajectory_id": "b", "run": "s2"}
    sqlite_store.command("import", jsonl(*chats))

    with pytest.raises(CommandError, match="no trajectory 'a' in the run 's2'"):
        sqlite_store.command("reward", jsonl({"trajectory_id": "a", "run": "s2", "reward": 2}))


def test_a_runs_reward_goes_to_a_trajectory_that_has_neither(sqlite_store, jsonl):
    chats = CHAT | {"trajectory_id": "a"}, CHAT | {"trajectory_id": "b", "run": "s2"}
    sqlite_store.command("import", jsonl(*chats))

    for _ in range(2):
        sqlite_store.command("reward", jsonl({"trajectory_id": "a", "run": "s2", "reward": 2}))

    rows = exported(sqlite_store, "trl-chat")
    assert {row["trajectory_id"]: row["reward"] for row in rows} == {"a": 2, "b": None}


def test_no_pattern_is_looked_for_in_the_ids_of_a_second_runs_calls(sqlite_store, jsonl):
    for run in ("s1", "s2"):
        sqlite_store.command("import", jsonl(CHAT | {"trajectory_id": "a", "run": run}))
    cleaning = "--sensitive=redact", "--sensitive-pattern=[0-9a-f]{16}"

    assert {row["run"] for row in exported(sqlite_store, "trl-chat", *cleaning)} == {"s1", "s2"}


def test_a_turns_reward_beyond_a_float_is_refused_by_name(sqlite_store, jsonl):
    sqlite_store.command("import", jsonl(FIRST))
    (document,) = exported(sqlite_store, "atif")
    document["steps"][-1]["extra"] = {"tokentape": {"reward": 10**400}}

    with pytest.raises(CommandError, match="must be a finite number"):
        sqlite_store.command("import", jsonl(document))


@pytest.mark.parametrize("format", ["openai", "trl-chat", "atif"])
@pytest.mark.parametrize(
    "asked",
    [
        [user([{"type": "text", "text": text} for text in ("Hi", "there")])],
        [*({"role": role, "content": role} for role in ("system", "developer")), user("Hi")],
        [user("Hi"), HO, {"role": "developer", "content": "Be brief."}, user("On")],
        [user([{"type": "text", "text": text} for text in ("Hi", "")])],
        [user([{"type": "text", "text": text} for text in ("Hi", "what does </think> end?")])],
    ],
)
def test_a_chats_own_row_is_not_stored_beside_it(sqlite_store, jsonl, asked, format):
    sqlite_store.command(
        "import", jsonl(FIRST | {"messages": [*asked, HO], "chat_template_kwargs": {"brief": True}})
    )

    printed = sqlite_store.command("import", jsonl(*exported(sqlite_store, format)))

    (row,) = exported(sqlite_store, "exchanges")
    assert len(row["exchanges"]) == asked.count(HO) + 1, printed


def test_an_agents_step_takes_no_other_role(sqlite_store, jsonl):
    sqlite_store.command("import", jsonl(FIRST))
    (document,) = exported(sqlite_store, "atif")
    document["steps"][-1]["extra"] = {"tokentape": {"role": "model"}}

    with pytest.raises(CommandError, match="its role cannot be 'model'"):
        sqlite_store.command("import", jsonl(document))


def test_a_developers_last_word_does_not_make_a_chat_another(sqlite_store, jsonl):
    line = FIRST | {"messages": [user("Hi"), HO, {"role": "developer", "content": "Stop."}]}
    sqlite_store.command("import", jsonl(line))

    sqlite_store.command("import", jsonl(line | {"run": "s2", "reward": None}))

    assert rewards_by_run(sqlite_store) == {"s2": 1}


def test_another_image_in_the_system_message_makes_another_chat(sqlite_store, jsonl):
    for name in "ab":
        image = {"type": "image_url", "image_url": {"url": f"https://example.com/{name}.png"}}
        messages = [{"role": "system", "content": [image]}, user("Hi"), HO]
        sqlite_store.command("import", jsonl(FIRST | {"messages": messages}))

    assert len(exported(sqlite_store, "openai")) == 2


PARTS = [{"type": "text", "text": text} for text in ("A.", "B.")]


@pytest.mark.parametrize("system", [PARTS, "A.\nB.", "A.B.", "A.\n\nB."])
def test_system_text_in_both_a_field_and_parts_is_stored_once(sqlite_store, jsonl, system):
    messages = [{"role": "system", "content": PARTS}, user("Hi"), HO]

    sqlite_store.command("import", jsonl({"system": system, "messages": messages}))

    (row,) = exported(sqlite_store, "openai")
    assert [message["role"] for message in row["messages"]] == ["system", "user", "assistant"]


def test_text_under_its_types_name_is_text(sqlite_store, jsonl):
    asked = user([{"type": "input_text", "input_text": "Hi"}])

    sqlite_store.command("import", jsonl({"messages": [asked, HO]}))

    assert exported(sqlite_store, "trl-chat")[0]["messages"][0]["content"] == "Hi"


def test_an_image_with_an_empty_text_is_an_image(sqlite_store, jsonl):
    image = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}, "text": ""}

    sqlite_store.command("import", jsonl({"messages": [user([image]), HO]}))

    assert manifest_of(sqlite_store.export("--format=trl-chat"))["left_out"] == {"images": 1}


def test_a_part_may_lack_its_type_but_not_have_a_list_for_it(sqlite_store, jsonl):
    untyped, listed = ["Hi", {"image_url": "https://example.com/a.png"}], [{"type": ["text"]}]

    assert "1 call" in sqlite_store.command("import", jsonl({"messages": [user(untyped), HO]}))
    with pytest.raises(CommandError, match="line 1: message 1"):
        sqlite_store.command("import", jsonl({"messages": [user(listed), HO]}))


def test_an_atif_image_with_an_empty_text_is_refused(sqlite_store, jsonl):
    sqlite_store.command("import", jsonl(FIRST))
    (document,) = exported(sqlite_store, "atif")
    document["steps"][0]["message"] = [{"type": "image", "source": {"path": "a.png"}, "text": ""}]

    with pytest.raises(CommandError, match="holds something other than text"):
        sqlite_store.command("import", jsonl(document))
