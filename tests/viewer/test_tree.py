from tests.support.conversations import says
from tests.support.draws import draw
from tests.support.toy import tool_call, user
from tokentape.model.exchange import Protocol, Status
from tokentape.viewer.conversations import main_conversation, task_of

SYSTEM = {"role": "system", "content": "Be brief."}


def call(messages, reply, choices=1, **fields):
    reply = says(reply) if isinstance(reply, str) else reply
    return draw([1], *[[2]] * choices, request={"messages": messages}, reply=reply, **fields)


def outline(*exchanges):
    return [
        (branch.label, branch.parent and branch.parent.number, [s.text for s in branch.steps])
        for branch in main_conversation(exchanges).walk()
    ]


def test_a_conversation_stays_one_when_the_agent_rewrites_what_it_sends_back():
    reply = {"content": " ", "reasoning": "Hm", "tool_calls": [tool_call("c", '{"a":1.0}')]}
    echo = {"role": "assistant", "content": None, "tool_calls": [tool_call("c", '{"a": 1}')]}
    result = {"role": "tool", "tool_call_id": "c", "content": "1"}

    tree = main_conversation([call([user("Go")], reply), call([user("Go"), echo, result], "Done")])

    assert [(step.role, step.reasoning) for step in tree.steps] == [
        ("user", ""),
        ("assistant", "Hm"),
        ("tool", ""),
        ("assistant", ""),
    ]
    assert tree.children == []


def test_a_reply_that_the_agent_changed_is_followed_by_the_changed_one():
    turns = [user("Go"), says("Short"), user("On"), says("OK"), user("End")]

    tree = main_conversation([call(turns[:1], "Long"), call(turns[:3], "OK"), call(turns, "Bye")])

    assert [step.text for step in tree.steps] == ["Go", "Long", "Short", "On", "OK", "End", "Bye"]
    assert [step.text for step in tree.steps if step.node.is_edit] == ["Short"]


def test_when_the_system_text_changes_the_fullest_conversation_is_the_main_one():
    early, late = ({"role": "system", "content": time} for time in ("9:00", "9:01"))

    assert outline(
        call([early, user("Go")], "OK"), call([late, user("Go"), says("OK"), user("On")], "End")
    ) == [
        ("Main conversation", None, ["9:01", "Go", "OK", "On", "End"]),
        ("Other system text", 1, ["9:00", "Go", "OK"]),
    ]


def test_the_main_conversation_follows_the_reply_that_the_agent_went_on_from():
    assert outline(
        call([user("Go")], "", 0, status=Status.ERROR),
        call([user("Go")], "One"),
        call([user("Go")], "Two"),
        call([user("Go")], "Three"),
        call([user("Go"), says("Two"), user("On")], "End", choices=2),
    ) == [
        ("Main conversation", None, ["Go", "Two", "On", "End"]),
        ("Failed call", 1, [""]),
        ("Earlier attempt", 1, ["One"]),
        ("Retry", 1, ["Three"]),
        ("Other choice", 1, ["End"]),
    ]


def test_a_branch_hangs_from_the_conversation_that_it_left():
    left, right = ([user("Go"), says("OK"), user(way)] for way in ("Left", "Right"))
    exchanges = [
        call([user("Go")], "OK"),
        call(left, "L"),
        call(right, "R1"),
        call(right, "R2"),
        call([*left, says("L"), user("On")], "End"),
    ]

    assert outline(*exchanges)[1:] == [
        ("Branch", 1, ["Right", "R2"]),
        ("Earlier attempt", 2, ["R1"]),
    ]
    *_, last = main_conversation(exchanges).walk()
    assert [step.text for step in last.conversation] == ["Go", "OK", "Right", "R1"]


def test_side_calls_and_sub_agents_never_become_the_main_conversation():
    assert outline(
        call([user("Name this")], "Title", purpose="title"),
        call([SYSTEM, user("Go")], "OK"),
        call([SYSTEM, user("Search")], "A", thread="sub"),
        call([SYSTEM, user("Search"), says("A"), user("More")], "B", thread="sub"),
        call([SYSTEM, user("Other")], "C"),
    ) == [
        ("Main conversation", None, ["Be brief.", "Go", "OK"]),
        ("Side call: title", 1, ["Name this", "Title"]),
        ("Sub-agent", 1, ["Search", "A", "More", "B"]),
        ("Separate conversation", 1, ["Other", "C"]),
    ]


def test_completions_show_their_prompt_whether_text_or_ids():
    assert outline(
        *(
            draw(
                [1],
                [2],
                request={"prompt": p},
                reply={"content": "x"},
                protocol=Protocol.COMPLETIONS,
            )
            for p in ("Once", [5, 6])
        )
    ) == [("Main conversation", None, ["Once", "x"]), ("Separate conversation", 1, ["[5, 6]", "x"])]


def test_an_image_stands_as_its_kind_and_a_file_in_a_tool_call_keeps_its_lines():
    parts = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "data:"}}]
    reply = {"tool_calls": [tool_call("c", r'{"path": "a.py", "text": "x = 1\ny = 2"}')]}

    question, answer = main_conversation([call([user(parts)], reply)]).steps

    assert question.text == "See\n[image_url]"
    assert answer.tool_calls[0].arguments == "path: a.py\ntext:\nx = 1\ny = 2"


def test_a_sub_agent_stands_between_the_call_that_started_it_and_the_result():
    start = {"role": "assistant", "tool_calls": [tool_call("c", "{}")]}
    turns = [SYSTEM, user("Go"), start, {"role": "tool", "tool_call_id": "c", "content": "Found"}]

    tree = main_conversation(
        [
            call(turns[:2], start),
            call([SYSTEM, user("Search")], "Found", thread="sub"),
            call(turns, "Done"),
            call([user("Sum up")], "Summary", purpose="summary"),
        ]
    )

    assert [(child.shared, child.place) for child in tree.children] == [(1, 3), (0, 5)]


def test_a_branch_without_text_is_told_by_its_tool_call_or_its_failure():
    tree = main_conversation(
        [
            call([user("Go")], {"content": "\n", "tool_calls": [tool_call("c", "{}")]}),
            call([user("Go")], "Half a", status=Status.DISCONNECTED),
            call([user("Go")], "OK"),
        ]
    )

    assert [(child.opening, child.steps[0].outcome) for child in tree.children] == [
        ("look {}", "complete"),
        ("The agent hung up before the reply ended.", "disconnected"),
    ]


def test_the_task_is_the_users_own_words_and_not_a_side_calls():
    parts = [{"type": "text", "text": text} for text in ("<reminder/>", "Fix\n  it")]
    title = call([user("Name this")], "Title", purpose="title")

    assert task_of([title, call([SYSTEM, user("<environment/>"), user(parts)], "OK")]) == "Fix it"
    assert (task_of([title]), task_of([])) == ("Name this", "")


def test_a_sliding_window_of_short_replies_changes_none_of_them():
    turns = [user("Go"), says("A"), user("a"), says("B"), user("b"), says("C"), user("c")]
    calls = [call(turns[:at], turns[at]) for at in (1, 3, 5)]

    *_, slid = main_conversation([*calls, call([turns[0], *turns[3:]], "D")]).walk()

    assert [(step.text, step.origin) for step in slid.conversation if step.role == "assistant"] == [
        ("B", "sampled under an earlier context"),
        ("C", "sampled under an earlier context"),
        ("D", ""),
    ]


def talk(topic, turns, reply="OK"):
    """Yield a conversation's calls, each made when it is asked for."""
    messages = []
    for turn in range(turns):
        messages = [*messages, user(f"{topic} {turn}")]
        yield call(messages, reply)
        messages = [*messages, says(reply) if isinstance(reply, str) else reply]


def test_single_calls_before_and_after_the_agent_are_no_planner():
    exchanges = [call([SYSTEM, user("Safe?")], "Yes"), *talk("Work", 3)]
    exchanges.append(call([SYSTEM, user("Still safe?")], "Yes"))

    assert main_conversation(exchanges).opening == "Work 0"


def test_of_two_that_take_turns_the_outer_leads_only_if_it_called_a_tool():
    delegates = {"role": "assistant", "tool_calls": [tool_call("c", "{}")]}
    for reply, main in (("A simulated user's words", "Inner 0"), (delegates, "Outer 0")):
        ways = {"o": talk("Outer", 3, reply), "i": talk("Inner", 4)}

        assert main_conversation([next(ways[way]) for way in "oiioiio"]).opening == main
