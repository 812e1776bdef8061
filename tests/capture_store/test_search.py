"""Phrases, on both databases."""

import json
import random
import sqlite3
from contextlib import closing

import pytest
import sqlalchemy as sa

from tests.support.searching import Shelf, call, said
from tests.support.stored import delete_trajectory
from tests.support.toy import tool_call, user
from tokentape.capture_store import pruning, schema, search
from tokentape.capture_store.database import StoreUnavailableError
from tokentape.capture_store.encoding.sections import decompress
from tokentape.capture_store.trajectories import restart
from tokentape.model import clock
from tokentape.model.exchange import Protocol
from tokentape.model.jsonio import Document
from tokentape.model.terms import MAX_PHRASE_TERMS, phrase_of
from tokentape.model.trajectory import Filters
from tokentape.proxy.call import MAX_NESTING
from tokentape.worker.builder import BuildError
from tokentape.worker.indexer import Indexer
from tokentape.worker.indexing import make_entries

# A text, phrases that it holds, and phrases that it does not.
CASES = [
    (
        "The quick\n brown  Fox.",
        ["QUICK BROWN", "fox.", "the"],
        ["brown quick", "qui", "the brown"],
    ),
    (
        "我想退回上周买的红色外套。",
        ["退回", "红色外套", "我", "套", "套。", "周 买"],
        ["回退", "红外"],
    ),
    ("東京タワーへ行きたいです", ["タワー", "ﾀﾜｰ", "行きたい", "京タ"], ["たい行", "てす"]),
    ("ฉันต้องการคืนสินค้า ขอบคุณ", ["คืนสินค้า", "ต้องการ", "ขอบคุณ"], ["ตองการ", "สินคืน"]),
    ("환불을 받고 싶어요", ["환불", "받고 싶"], ["화", "불환"]),
    ("用Python3写", ["python3", "用python3写", "用 Python3", "写"], ["python", "用写"]),
    ("Crème brûlée, Straße, Łódź", ["creme BRULEE", "cre\u0300me", "strasse", "lodz"], ["crem"]),
    ("ΟΔΥΣΣΕΥΣ и Ёжик", ["οδυσσεύς", "ежик"], ["еж"]),
    ("مَرْحَبًا بالعالم", ["مرحبا بالعالم"], ["عالم"]),
    ("नमस्ते दुनिया", ["दुनिया"], ["दनया"]),
    ("ship it 🚀👍🏽 ❤️", ["🚀", "it🚀", "👍", "❤"], ["👍🚀", "🎉"]),
    ("x = get_user_id(a.b)", ["get_user_id", "user", "id(a.b)", "_"], ["get user", "a,b"]),
    ("C++ isn\u2019t C# -> ok", ["c++", "isn't", "->", "C#"], ["c+++", "<-", "isnt"]),
    ("""a" OR b* NEAR(c) 'd':* & !e \\ %""", ['a" OR b*', "'d':* & !e \\", "near("], ['"a"', "%%"]),
    ("nul\0between\ud800halves", ["nul between halves", "nul\0between"], ["nulbetween"]),
    (f"sha {'ab12' * 16} {'ü' * 3000}", ["AB12" * 16, "ü" * 3000], ["ab12" * 15, "ü" * 2999]),
    ('{"city": "\\u5317\\u4eac", "a": "one\\ntwo"}', ['"city": "北京"', "one two"], ["ntwo"]),
    (json.dumps("上海\nfound"), ["上海", "海 found"], ["nfound"]),
    (json.dumps({"output": json.dumps({"city": "広島"})}), ["広島"], ["島広"]),
    ('{"code": "cut\\nshort \\u00e9t\\u00e9 \\ud83d', ["cut short", "été"], ["short cut"]),
    ('Observation: {"city": "\\u6df1\\u5733"}', ["深圳", "\\u6df1"], ["圳深"]),
    ("C:\\new\\table", ["c:\\new\\table"], ["ew", "able"]),
]


@pytest.fixture
def shelf(database):
    return Shelf(database)


def test_a_phrase_is_found_in_any_script_and_is_never_syntax(shelf):
    for number, (text, _, _) in enumerate(CASES):
        shelf.add(str(number), call([user(text)]))

    for number, (_, held, lacking) in enumerate(CASES):
        assert [q for q in held + lacking if str(number) in shelf.find(q=q)] == held


@pytest.mark.parametrize("phrase", ["", " \n\0", "\u200b", "a " * 101, "字" * 101])
def test_a_phrase_that_cannot_be_looked_for_is_refused(phrase):
    with pytest.raises(ValueError, match="phrase has"):
        phrase_of(phrase)


def test_all_of_a_conversation_is_searched_but_no_image(shelf):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORpixels"}}
    asked = {"role": "user", "content": [{"type": "text", "text": "first part"}, image]}
    result = {"role": "tool", "content": f"shot data:image/png;base64,R0lGOD {'QUJD/' * 99} end"}
    reply = said("the answer", reasoning="a thought", tool_calls=[tool_call("1", '{"k":"välue"}')])
    shelf.add("a", call([{"role": "system", "content": "be kind"}, asked, result], reply))
    shelf.add("b", call(None, said("went on"), prompt="once upon"))

    held = ["be kind", "first part", "shot", "end", "the answer", "a thought", "look", "value"]
    lacking = ["iVBORpixels", "R0lGOD", "QUJD", "image_url", "kind first", "answer a", "system"]
    assert [q for q in held + lacking if shelf.find(q=q) == ["a"]] == held
    assert shelf.find(q="once upon") == shelf.find(q="went on") == ["b"]


def test_calls_that_have_no_chat_form_are_searched(shelf):
    """With `--native`, one block or item that Chat lacks leaves the whole request as it came."""
    blocks = [
        {"type": "thinking", "thinking": "a thought", "signature": "opaque"},
        {"type": "tool_use", "id": "1", "name": "look", "input": {"city": "Zürich"}},
    ]
    result = {"type": "tool_result", "content": [{"type": "text", "text": "it rains"}]}
    messages = call([user("hi"), said(blocks), user([result])], system=[{"text": "be kind"}])
    messages.protocol = Protocol.MESSAGES
    searched = {"type": "server_tool_use", "name": "hosted", "input": {"query": "umbrellas"}}
    messages.response_body = Document.of({"content": [searched]})
    items = [
        user([{"type": "input_text", "text": "hi"}]),
        {"type": "reasoning", "summary": [{"text": "a thought"}], "encrypted_content": "opaque"},
        {"type": "function_call", "name": "look", "arguments": '{"city": "Z\\u00fcrich"}'},
        {"type": "function_call_output", "output": "it rains"},
    ]
    responses = call(None, input=items, instructions="be kind")
    responses.protocol = Protocol.RESPONSES
    hosted = {"type": "mcp_call", "name": "hosted", "arguments": "{}", "output": "umbrellas"}
    responses.response_body = Document.of({"output": [hosted]})
    shelf.add("m", messages)
    shelf.add("r", responses)

    held = ["be kind", "hi", "a thought", "zurich", "it rains", "umbrellas", "OK"]
    assert {q: shelf.find(q=q) for q in held} == {q: ["m", "r"] for q in held}
    assert shelf.find(tool="look") == shelf.find(tool="hosted") == ["m", "r"]
    assert shelf.find(q="opaque") == []


def test_rarer_forms_of_chat_and_completions_are_searched(shelf):
    older = said(None, function_call={"name": "look", "arguments": '{"city": "Bern"}'})
    parts = said([{"type": "thinking", "thinking": "in a part"}], thinking="in a field")
    shelf.add("a", call([older, parts]))
    failed = call(None, prompt=["first prompt", "second prompt"])
    failed.generations = []
    shelf.add("b", failed)

    assert [shelf.find(q=q) for q in ("bern", "in a part", "in a field")] == [["a"]] * 3
    assert shelf.find(tool="look") == ["a"]
    assert shelf.find(q="second prompt") == ["b"]


@pytest.mark.parametrize("vocabulary", [3, 100_000])
def test_no_phrase_is_lost_to_the_limits_of_a_passage(shelf, vocabulary):
    """Few words reach the limit of repeats. Many long ones reach those of positions and bytes."""
    rng = random.Random(0)
    words = [f"w{rng.randrange(vocabulary):039}" for _ in range(17_000)]
    shelf.add("a", call([user(" ".join(words))]))
    starts = [0, *range(15_898, 15_904), 16_380, 16_900, *rng.sample(range(16_900), 12)]

    for start in starts:
        phrase = words[start : start + MAX_PHRASE_TERMS]
        assert shelf.find(q=" ".join(phrase)) == ["a"]
    assert shelf.find(q=" ".join(reversed(phrase))) == []


def test_edited_texts_are_found_as_a_plain_search_finds_them(shelf):
    rng = random.Random(1)
    words = rng.choices(["aa", "b", "cc", "字", "文", ","], k=600)
    texts, phrases = [], []
    for _ in range(8):
        at = rng.randrange(len(words))
        words[at : at + rng.randrange(3)] = rng.choices(["aa", "dd", "字"], k=rng.randrange(1, 4))
        texts.append(" ".join(words))
        phrases += [words[max(at - n, 0) :][:MAX_PHRASE_TERMS] for n in (0, 99)]
        phrases += [rng.choices(words, k=4) for _ in range(3)]
    shelf.add("a", *(call([user(text)]) for text in texts))

    for phrase in map(" ".join, phrases):
        assert bool(shelf.find(q=phrase)) == any(f" {phrase} " in f" {text} " for text in texts)


def indexed_terms(shelf, name):
    (entry,) = make_entries(shelf.database, [name])
    return sum(len(passage.text.split()) for passage in entry.passages)


@pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)
def test_what_is_sent_again_is_indexed_once(shelf):
    turns = [" ".join(f"t{turn}w{n}" for n in range(500)) for turn in range(20)]
    messages = [user(turn) for turn in turns]
    shelf.add("appends", *(call(messages[:n]) for n in range(1, 21)))
    shelf.add("slides", *(call(messages[n : n + 5]) for n in range(16)))
    shelf.add("grows", *(call(None, prompt=" ".join(turns[:n])) for n in range(1, 21)))
    shelf.add("stamped", *(call([user(f"At {n}: {' '.join(turns)}")]) for n in range(20)))

    for name in ("appends", "slides", "grows", "stamped"):
        assert 10_000 <= indexed_terms(shelf, name) < 12_500


def passage_ids(shelf):
    with shelf.database.reading() as connection:
        return set(connection.scalars(sa.select(schema.passages.c.id)))


def test_the_index_follows_growth_restarts_and_deletions(shelf):
    long = user(" ".join(map(str, range(20_000))))
    shelf.add("a", call([long]))
    assert shelf.find(q="19999") == ["a"]
    first, _ = sorted(passage_ids(shelf))

    shelf.add("a", call([long, said("OK."), user("later")]))
    assert shelf.find(q="later") == shelf.find(q="7 8") == shelf.find(q="19999") == ["a"]
    assert first in passage_ids(shelf)

    with shelf.database.writing() as write:
        aside = restart(write, "a", "failed")
    assert shelf.find(q="later") == [aside]

    with shelf.database.writing() as write:
        delete_trajectory(write, aside)
    assert not passage_ids(shelf)
    shelf.add("b", call([user("other")]))  # It gets the id of a deleted passage.
    assert (shelf.find(q="7 8"), shelf.find(q="other")) == ([], ["b"])


@pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)
def test_pruning_leaves_no_term_in_the_index(shelf):
    for name in ("xylophone", "zeppelin"):
        shelf.add(name, call([user(f"{name} and {name} again")]))
        assert shelf.find(q=name) == [name]
    shelf.add("unindexed", call([user("xylophone")]))

    pruning.prune(shelf.database, clock.now() + 1, Filters(q="xylophone"))

    with closing(sqlite3.connect(shelf.database.file)) as connection:
        connection.execute("INSERT INTO passage_index (passage_index) VALUES ('integrity-check')")
        blocks = b"".join(b for (b,) in connection.execute("SELECT block FROM passage_index_data"))
    assert b"zeppelin" in blocks and b"xylophone" not in blocks
    assert shelf.find() == ["zeppelin", "unindexed"]


@pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)
def test_the_index_holds_just_the_passages_after_any_change(shelf, monkeypatch):
    """It is told of a deletion with other text than it was given: each term once, and sorted."""
    monkeypatch.setattr(search, "_PAGES_MERGED_AT_ONCE", 1)
    rng = random.Random(0)
    for step in range(24):
        words = [f"w{rng.randrange(900)}" for _ in range(2000)] + [rng.choice(CASES)[0]] * 2
        shelf.add(name := rng.choice("abc"), call([user(" ".join(words))]), run=name)
        assert name in shelf.find(q=" ".join(words[:5]))
        if step % 7 == 6:
            pruning.prune(shelf.database, clock.now() + 1, Filters(run=name))
        elif step % 5 == 4:
            with shelf.database.writing() as write:
                delete_trajectory(write, name)

    with closing(sqlite3.connect(shelf.database.file)) as connection:
        run = connection.execute
        run("INSERT INTO passage_index (passage_index) VALUES ('integrity-check')")
        run("CREATE VIRTUAL TABLE temp.held USING fts5vocab(main, passage_index, instance)")
        stored = run("SELECT id, terms FROM passages")
        wanted = {(key, term) for key, terms in stored for term in decompress(terms).split()}
        assert set(run("SELECT doc, CAST(term AS BLOB) FROM held")) == wanted != set()


def test_an_entry_that_is_outdated_is_not_stored(shelf):
    shelf.add("a", call([user("one")]))
    shelf.add("b", call([user("secret")]))
    early = make_entries(shelf.database, ["a"]) + make_entries(shelf.database, ["b"])
    shelf.add("a", call([user("two")]))
    assert shelf.find(q="two") == ["a"]
    with shelf.database.writing() as write:
        delete_trajectory(write, "b")
    shelf.add("b", call([user("anew")]))

    with shelf.database.writing() as write:
        search.save_entries(write, early)

    assert len(passage_ids(shelf)) == 1
    assert (shelf.find(q="two"), shelf.find(q="secret")) == (["a"], [])


def test_one_that_cannot_be_indexed_holds_up_no_other_and_is_named(database):
    def make(keys):
        if "b" in keys:
            raise BuildError("The worker died.")
        return make_entries(database, keys)

    shelf = Shelf(database, Indexer(database, make))
    for name in "abcd":
        shelf.add(name, call([user("hello")]), run="bad" if name == "b" else "good")

    assert shelf.reader.prepare(Filters(q="hello")).pending == 1
    with pytest.raises(StoreUnavailableError, match=r"1 trajectory could not .* 'b'"):
        shelf.find(q="hello")
    assert shelf.find(q="hello", run="good") == ["a", "c", "d"]


@pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)
def test_no_malformed_request_keeps_its_trajectory_from_being_indexed(shelf):
    deep = "[" * MAX_NESTING + "]" * MAX_NESTING  # The proxy refuses what is deeper.
    bodies = [
        "not JSON",
        "[]",
        '{"messages": 1, "metadata": 1, "user": {"a": NaN}}',
        '{"messages": [1, {"content": [1, {"text": 1}], "tool_calls": [{"function": 1}]}]}',
        f'{{"messages": [{{"tool_calls": [{{"function": {{"arguments": {deep}}}}}]}}]}}',
        f'{{"messages": [{{"content": {deep}}}], "metadata": {{"a": {deep}}}, "user": {deep}}}',
    ]
    for number, body in enumerate(bodies):
        calls = [call([]), call([]), call(None)]
        for one in calls:
            one.request_body = Document(body.encode())
        shelf.add(str(number), *calls)

    assert len(shelf.find(q="OK")) == len(bodies)
