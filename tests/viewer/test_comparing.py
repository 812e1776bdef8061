"""Lists, groups and runs, in a real Chromium."""

import re

from playwright.sync_api import expect

from tests.support.browser import watched_page
from tests.support.conversations import says
from tests.support.toy import user


def names(page):
    return page.locator("tbody th a")


def cells(row):
    return [text.strip() for text in row.locator("th, td").all_inner_texts()]


def test_lists_are_counted_and_sorted_by_their_headings(page, tape):
    for name, reward, words in (("b", 1000.45, 1), ("c", 999.96, 9), ("a", 12345, 5)):
        tape.chat([user("Go " * words)], f"/r/ranked-{name}/g/{name}/t/ranked-{name}")
        tape.label(f"ranked-{name}", reward=reward, metadata={"test": "ranked"})

    for path, prefix in (("trajectories", "ranked-"), ("groups", ""), ("runs", "ranked-")):
        page.goto(f"/ui/{path}?metadata.test=ranked")
        expect(page.locator("h1")).to_contain_text("3 found")
        expect(page.locator("tbody tr")).to_contain_text(["12345", "999.96", "1000.45"])
        for heading, order in (("eward", "abc"), ("eward", "cba"), ("Tokens", "cab")):
            page.locator("thead").get_by_role("link", name=heading).click()
            expect(names(page)).to_have_text([prefix + name for name in order])
        page.get_by_role("button", name="Filter").click()
        expect(page.locator("[aria-sort=descending]")).to_contain_text("Tokens")


def test_the_same_day_in_since_and_until_finds_that_day(page, tape):
    day = tape.label("dated", run="dated")["created_at"][:10]
    page.goto("/ui/trajectories?run=dated")

    page.get_by_label("Since").fill(day)
    page.get_by_label("Until").fill(day)
    page.keyboard.press("Enter")

    expect(page).to_have_url(re.compile("until="))
    expect(names(page)).to_have_text(["dated"])
    page.goto(f"/ui/trajectories?run=dated&until={day}T00:00")
    expect(page.locator("h1")).to_contain_text("0 found")


def test_a_phrase_is_searched_from_the_box(page, tape):
    tape.chat([user("Where is my parcel?")], "/r/sought/t/parcel")
    tape.chat([user("My parcel is where?")], "/r/sought/t/lecrap")
    page.goto("/ui/trajectories?run=sought")

    page.get_by_label("Search").press_sequentially("is my parcel\n")

    expect(names(page)).to_have_text(["parcel"])


def test_a_page_past_the_end_says_so(page, tape):
    tape.label("only", run="short", group="g")

    for path, count in (
        ("groups?start=50", "1 group"),
        ("runs?start=50", "1 run"),
        ("trajectories?older_than=1:a", "1 trajectory"),
        ("group?group=g&start=8", "1 rollout"),
    ):
        page.goto(f"/ui/{path}&run=short")
        expect(page.locator(".empty")).to_have_text(re.compile(f"past the end .* has {count}."))


def test_a_list_gives_the_last_error_of_each_trajectory(page, tape):
    for name, error in (("a", "At first"), ("a", "Too long"), ("b", "No such tool")):
        tape.chat([user("Go")], f"/r/erring/t/erring-{name}", fail=error)

    page.goto("/ui/trajectories?run=erring&problem=status")

    expect(page.locator(".failure")).to_have_text(["No such tool", "Too long"])


def test_the_overview_leads_to_a_reward_for_a_mistyped_id(page, tape):
    tape.chat([user("Go")], "/r/slip/t/meant")
    tape.label("meant", reward=1)
    tape.label("menat", run="slip", reward=1)
    page.goto("/ui/?run=slip")

    page.get_by_role("link", name="Rewarded, but no calls").click()

    expect(names(page)).to_have_text(["menat"])


def test_native_calls_without_ids_are_blamed_on_that_flag(browser, upstream, start_tape):
    message = {"type": "message", "role": "assistant", "stop_reason": "end_turn"}
    upstream.answer = lambda _, reply: reply.send(
        message | {"content": [{"type": "text", "text": "OK."}]}
    )
    tape = start_tape(upstream=upstream.url, native=True)
    tape.post(
        "/t/n/v1/messages", json={"model": "policy", "max_tokens": 9, "messages": [user("Go")]}
    )

    with watched_page(browser, tape.url) as page:
        page.goto("/ui/")
        for link in ("Faulty evidence", "n", "call 1 JSON", None):
            if link != "call 1 JSON":
                expect(page.locator("main")).to_contain_text("without --native")
                expect(page.locator("main")).not_to_contain_text(re.compile("router|gateway"))
            if link:
                page.get_by_role("link", name=re.compile(f"^{link}\\b")).click()


def test_the_best_and_the_worst_of_a_group_are_seen_together(page, tape):
    for reward in range(8):
        tape.label(f"eight-{reward}", run="eight", group="g", reward=1000 + reward / 8)
    page.goto("/ui/group?run=eight&group=g")
    heads = page.locator(".columns header a")
    expect(page.locator(".facts")).to_contain_text("Mean reward1000.4375")

    page.get_by_role("link", name="Best and worst").click()

    expect(heads).to_have_text(["eight-7", "eight-0"])
    expect(heads.last).to_be_in_viewport()
    page.get_by_label("Compare eight-3").check()
    page.get_by_role("button", name="Compare").click()
    expect(heads).to_have_text(["eight-7", "eight-3", "eight-0"])


def test_a_column_has_the_planner_and_the_ending_and_names_what_it_leaves_out(page, tape):
    def talk(name, *said):
        messages = []
        for words in said:
            tape.chat(messages := [*messages, user(words)], f"/r/whole/g/g/t/{name}")
            messages.append(says("OK."))

    talk("delegating-rollout", "Plan")
    talk("delegating-rollout", "Search", "Deeper", "Deepest")
    tape.chat([user("Plan"), says("OK."), user("Found")], "/r/whole/t/delegating-rollout")
    talk("compacted", "Work", "More", "Most")
    talk("compacted", "A summary, then the fix")

    page.goto("/ui/group?run=whole&group=g")

    planner, compacted = page.locator(".columns > section").all()
    expect(planner.locator(".user")).to_contain_text(["Plan", "Found"])
    expect(compacted.locator(".user")).to_contain_text(["Work", "More", "Most", "then the fix"])
    expect(compacted).to_contain_text("The rollout ended in another conversation")
    planner.get_by_text("Not shown: 1 other conversation").click()
    planner.get_by_role("link", name="Separate conversation").click()
    expect(page.locator(".user")).to_contain_text(["Search", "Deeper", "Deepest"])


def test_a_run_shows_reward_by_version_its_batches_staleness_and_the_pause(
    browser, engine, start_tape, db_url
):
    tape = start_tape(upstream=engine.url, db=db_url)
    for version, rewards in (("v1", (0, 0.5)), ("v2", (0.5, 1)), ("v3", (1, 0.75))):
        tape.put("/api/v1/weight-version", json={"weight_version": version}).raise_for_status()
        tape.patch(f"/api/v1/groups/{version}?run=exp", json={"size": 2})
        for number, reward in enumerate(rewards):
            tape.chat([user("Go")], f"/r/exp/g/{version}/t/{version}-{number}")
            tape.label(f"{version}-{number}", reward=reward, finished=True)
    tape.patch("/api/v1/groups/late?run=exp", json={"size": 2})
    tape.put("/api/v1/batches/step-0", json={"run": "exp", "groups": 1, "max_staleness": 1})

    with watched_page(browser, tape.url) as page:
        page.goto("/ui/runs")
        page.get_by_role("link", name="exp").click()

        expect(page.locator("#versions circle")).to_have_count(3)
        assert list(map(cells, page.locator("#versions tbody tr").all())) == [
            ["v3", "0", "2", "0.875", "0.75", "1"],
            ["v2", "1", "2", "0.75", "0.5", "1"],
            ["v1", "2", "2", "0.25", "0", "0.5"],
        ]
        name, _, *rest = cells(page.locator("#batches tbody tr"))
        assert [name, *rest] == ["step-0", "v3", "2", "0.75", "1", "1 too stale", "1 group"]
        waiting = ["1 complete, staleness 2", "1 complete, staleness 0", "1 incomplete"]
        expect(page.locator("#waiting .badge")).to_have_text(waiting)
        expect(page.locator(".tiles")).to_contain_text("not paused")
        tape.post("/api/v1/pause").raise_for_status()
        page.reload()
        expect(page.locator(".tiles")).to_contain_text("Paused")
        page.get_by_text("1 group").click()
        page.get_by_role("link", name="v2").click()
        expect(page.locator(".facts")).to_contain_text("Batchstep-0")


def test_a_version_whose_name_comes_again_after_a_rollback_has_its_own_row(
    browser, engine, start_tape
):
    tape = start_tape(upstream=engine.url)
    tape.label("back-2", run="back")  # Made long before its calls, which must not move its version.
    for number, version in enumerate(("b1", "b2", "b3", "b1", "b2")):
        tape.put("/api/v1/weight-version", json={"weight_version": version}).raise_for_status()
        tape.chat([user("Go")], f"/r/back/t/back-{number}")
        tape.label(f"back-{number}", reward=number)
    tape.patch("/api/v1/groups/g?run=back", json={"size": 1})
    tape.chat([user("Go")], "/r/back/g/g/t/back-failed", fail="No")
    tape.label("back-failed", reward=0, finished=True)
    for name in (*range(5), "failed"):
        tape.api(f"/trajectories/back-{name}/records")

    with watched_page(browser, tape.url) as page:
        page.goto("/ui/run?run=back")

        assert [cells(row)[:4] for row in page.locator("#versions tbody tr").all()] == [
            ["b2", "0", "1", "4"],
            ["b3", "3", "1", "2"],
            ["b2", "2", "1", "1"],
            ["b1", "1", "2", "1.5"],
        ]
        expect(page.locator("#versions")).to_contain_text("Left out: 1 rewarded rollout")
        expect(page.locator("#waiting .badge")).to_have_text("1 complete, staleness unknown")


def test_a_name_that_is_no_id_any_more_shows_none_of_its_runs_by_chance(tape):
    for run in "abc":
        tape.chat([user("Go")], f"/r/{run}/t/triplet")
    tape.delete("/api/v1/trajectories/triplet?run=a").raise_for_status()

    answer = tape.get("/ui/trajectories/triplet")

    assert (answer.status_code, "2 runs have a trajectory" in answer.text) == (409, True)
    assert tape.get("/ui/trajectories/triplet?run=b").is_success


def test_a_reward_for_a_deleted_trajectory_does_not_go_to_its_namesake(page, tape):
    tape.chat([user("Go")], "/r/gone/t/twin")
    tape.patch("/api/v1/trajectories/twin?run=", json={"metadata": {"a": 1}}).raise_for_status()
    page.goto("/ui/trajectories/twin?run=gone")
    tape.delete("/api/v1/trajectories/twin?run=gone").raise_for_status()

    page.get_by_label("Reward").press_sequentially("1\n")

    expect(page.get_by_role("status")).to_contain_text("has been deleted")
    assert tape.api("/trajectories/twin")["reward"] is None
