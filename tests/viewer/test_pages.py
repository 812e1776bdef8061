"""What the pages answer, where that needs no browser."""

import re
import sys
from types import SimpleNamespace

import pytest

from tests.support.toy import user
from tokentape.capture_store import groups
from tokentape.model import clock
from tokentape.viewer.pages.group import COLUMNS
from tokentape.viewer.plots import plot
from tokentape.viewer.text import number, share, visible


def row_names(response):
    assert response.status_code == 200, response.text
    return re.findall(r'<th scope="row"[^>]*>\s*<a [^>]*>([^<]*)', response.text)


def test_every_list_works_on_each_database(engine, start_tape, db_url):
    tape = start_tape(upstream=engine.url, db=db_url)
    tape.chat([user("Go")], "/g/task/t/a")
    tape.chat([user("Go")], "/g/task/t/a")
    tape.chat([user("Go")], "/g/task/t/b", fail="No")
    tape.label("a", reward=1e200)
    tape.label("b", reward=-3e200)

    for query in ("", "model=policy&min_reward=0"):
        assert "-1e+200" in tape.get(f"/ui/groups?{query}").text  # The whole group's mean.
    assert row_names(tape.get("/ui/groups?model=other")) == []
    assert row_names(tape.get("/ui/"))[0] == "Failed calls: error"
    assert row_names(tape.get("/ui/group?group=task")) == ["a", "b"]
    for query, expected in {
        "": ["b", "a"],
        "problem=status": ["b"],
        "problem=split:retry": ["a"],
        "problem=split:%00": [],
        "problem=gap": [],
        "model=policy&max_reward=0": ["b"],
        "older_than=999999999999999999:x": ["b", "a"],
    }.items():
        assert row_names(tape.get(f"/ui/trajectories?{query}")) == expected


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/?since=yesterday", 400, "not an ISO 8601 time"),
        ("/?min_reward=nan", 400, "not a finite number"),
        ("/?metadata=task", 400, "expected KEY=VALUE"),
        ("/trajectories?rnu=a", 400, "no parameter of this page"),
        ("/trajectories?problem=luck", 400, "does not begin with one of"),
        ("/trajectories?older_than=-1:a", 400, "not a whole number"),
        ("/groups?start=99999999999999999999", 400, "not a whole number in range"),
        ("/trajectories?min_reward=0,5", 400, "such as 0.5"),
        ("/run?run=none", 404, "There is no run"),
        ("/group?group=none", 404, "There is no group"),
        ("/trajectories/%00", 404, "There is no trajectory"),
        ("/exchanges/none", 404, "There is no exchange"),
        ("/static/none.css", 404, "Not Found"),
    ],
)
def test_a_bad_address_gets_a_page_that_names_the_cause(tape, path, status, cause):
    response = tape.get(f"/ui{path}")

    assert (response.status_code, cause in response.text) == (status, True)
    assert "default-src 'none'" in response.headers["content-security-policy"]


@pytest.mark.parametrize(
    "body",
    [
        b"not json",
        b'{"messages": 5}',
        b'{"messages": [null, {"role": [], "content": {"a": 1}, "tool_calls": [{"id": {}}]}]}',
        b'{"messages": [{"content": [{"text": NaN}], "tool_call_id": [1]}], "tools": [{}, 1]}',
    ],
)
def test_a_malformed_request_can_be_looked_at(tape, body):
    (exchange,) = tape.exchanges(tape.post("/v1/chat/completions", content=body))

    for path in (f"trajectories/{exchange['trajectory_id']}", f"exchanges/{exchange['id']}"):
        assert "Unreadable" in tape.get(f"/ui/{path}").text


def test_a_large_group_is_listed_whole_and_compared_a_page_at_a_time(tape):
    for reward in range(COLUMNS + 1):
        tape.label(f"many-{reward}", group="many", reward=reward)

    first, second = (tape.get(f"/ui/group?group=many&start={start}") for start in (0, COLUMNS))

    assert len(row_names(first)) == COLUMNS + 1
    assert [page.text.count('<section class="conversation">') for page in (first, second)] == [
        COLUMNS,
        1,
    ]


def test_a_number_keeps_the_digits_that_tell_rewards_apart():
    values = (999.96, 1000.45, 12345.0, 0.99996, 0.1 + 0.2, 12345678901.5, 1e200)

    assert " ".join(map(number, values)) == "999.96 1000.45 12345 0.99996 0.3 12345678901.5 1e+200"


def test_a_plot_holds_the_widest_range():
    most = sys.float_info.max

    assert [mark.y for mark in plot("abc", [most, 0, -most]).marks] == [0, 50, 100]


def test_a_share_never_rounds_an_exception_away():
    assert [share(n, 100_000) for n in (0, 1, 99_999, 100_000)] == ["0%", "0.1%", "99.9%", "100%"]


def test_text_that_a_model_reads_and_a_person_would_not_is_spelled_out():
    joined = "\U0001f469\u200d\U0001f4bb"

    assert visible(f"a\u200bb\U000e0041\t{joined}") == rf"a\u200bb\U000e0041{chr(9)}{joined}"


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([0.5437, None], (0, 0.6)),
        ([-0.3, 41], (-0.3, 50)),
        ([0], (0, 1)),
        ([1.7e308], (0, 1.7e308)),
    ],
)
def test_a_plots_scale_holds_zero_and_ends_on_round_numbers(values, scale):
    drawn = plot(["a", "b"], values)

    assert (drawn.low, drawn.high) == pytest.approx(scale)
    assert all(0 <= mark.y <= 100 for mark in drawn.marks)


@pytest.mark.parametrize("signs", [(1, 1), (1, -1, -1)])
def test_the_largest_rewards_break_no_page(tape, signs):
    run = f"huge-{len(signs)}"  # numpy's nan_to_num makes such rewards of infinite ones.
    for place, sign in enumerate(signs):
        tape.label(f"{run}-{place}", run=run, group="g", reward=sign * sys.float_info.max)

    for path in ("?", "trajectories?", "groups?", "runs?", "run?", "group?group=g&"):
        shown = tape.get(f"/ui/{path}run={run}")
        assert shown.status_code == 200, path
        assert not re.search(r'="-?(nan|inf)%', shown.text), path


def test_a_group_is_complete_once_its_deadline_has_passed(tape, monkeypatch):
    tape.label("timely", group="due", reward=1, finished=True)
    deadline = clock.now() + 3600 * clock.SECOND
    tape.patch("/api/v1/groups/due", json={"deadline": clock.to_iso(deadline)}).raise_for_status()
    assert "not yet" in tape.get("/ui/group?group=due").text

    monkeypatch.setattr(groups, "clock", SimpleNamespace(now=lambda: deadline, to_iso=clock.to_iso))

    assert "not yet" not in tape.get("/ui/group?group=due").text
