"""What people do in the viewer, in a real Chromium."""

import re
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.support.browser import watched_page
from tests.support.conversations import says
from tests.support.toy import prompt_ids, tool_call, user
from tests.viewer.conftest import WORDED
from tokentape.viewer.query import PAGE_SIZE

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script>\"'{{7*7}}[a](javascript:alert(3))"


def open_record(page, tape, trajectory, place=0, fragment=""):
    record = tape.records(trajectory)[place]
    page.goto(f"/ui/trajectories/{trajectory}/records/{record['id']}{fragment}")
    return record


def inspected(page, field):
    return page.locator(f"#inspector [data-field={field}]")


def token(page, position):
    return page.locator(f'#token-list [data-position="{position}"]')


def style(locator, name):
    return locator.evaluate("(node, name) => getComputedStyle(node)[name]", name)


def test_an_empty_store_says_how_to_point_an_agent_here(browser, engine, start_tape):
    tape = start_tape(upstream=engine.url)
    with watched_page(browser, tape.url) as page:
        page.goto("/ui")

        expect(page.locator("main")).to_contain_text(f"OPENAI_BASE_URL={tape.url}/v1")


def test_the_welcome_page_asks_for_the_agents_key_and_does_not_show_it(browser, engine, start_tape):
    tape = start_tape(upstream=engine.url, api_key="sesame")
    with watched_page(browser, tape.url) as page:
        page.goto("/ui")

        expect(page.locator("pre")).to_contain_text(["OPENAI_API_KEY=", "ANTHROPIC_API_KEY="])
        assert "sesame" not in page.content()


def test_the_overview_leads_from_a_problem_to_its_fix_and_its_examples(page, tape):
    tape.chat([user("Go")], "/r/health/t/fine")
    tape.chat([user("Go")], "/r/health/t/redrawn")
    tape.chat([user("Go")], "/r/health/t/redrawn")
    tape.chat([user("Go")], "/r/health/t/idless", drop_ids=True)
    tape.chat([user("Go")], "/r/health/t/refused", fail="Too long")
    tape.label("fine", reward=0.75)

    page.goto("/ui/?run=health")

    expect(page.locator(".tiles .card", has_text="Exact ids")).to_contain_text("75.0%3 of 4")
    plotted = [
        [tip.rpartition(" ")[2] for tip in plot.locator("title").all_text_contents()]
        for plot in page.locator(".plot").all()
    ]
    assert [sum(map(float, values)) for values in plotted] == [5, 1, 0.75]
    page.get_by_text("The plots as a table").press("Enter")
    assert sum(map(int, page.locator("#plotted td:nth-child(2)").all_inner_texts())) == 5
    for problem, fix, example in (
        ("Faulty evidence: token ids missing", "tokentape doctor", "idless"),
        ("Retry", "raise its timeout", "redrawn"),
        ("Failed calls: error", "refused the call", "refused"),
    ):
        page.goto("/ui/?run=health")
        expect(page.get_by_role("row", name=problem)).to_contain_text(fix)
        page.get_by_role("link", name=problem).click()
        expect(page.locator("tbody th a")).to_have_text([example])
        expect(page.locator("tbody .task")).to_have_text("Go")
    page.get_by_role("link", name="refused").click()
    expect(page.locator(".message.failed")).to_contain_text("Too long")


def test_filters_live_in_the_address_and_survive_paging(page, tape):
    names = [f"paged-{n:02}" for n in range(PAGE_SIZE + 3)]
    for number, name in enumerate(names):
        tape.label(name, run="paged", reward=number, metadata={"task": "a=b"})
    page.goto("/ui/trajectories")

    page.get_by_label("Run").fill("paged")
    page.get_by_label("Reward ≥").fill("1")
    page.get_by_text("More filters").click()
    page.get_by_label("Metadata", exact=True).fill("task=a=b")
    page.keyboard.press("Enter")

    expect(page).to_have_url("/ui/trajectories?run=paged&min_reward=1&metadata=task%3Da%3Db")
    expect(page.locator("tbody th a")).to_have_text(names[:2:-1])
    page.get_by_role("link", name="Older").click()
    expect(page.locator("tbody th a")).to_have_text([names[2], names[1]])
    expect(page.get_by_label("Metadata", exact=True)).to_have_value("task=a=b")


def test_a_groups_rollouts_stand_side_by_side_with_their_advantages(page, tape):
    for name, reward in (("poor", 0), ("good", 1), ("fair", 0.5)):
        tape.chat([user("The task")], f"/r/sides/g/task/t/{name}", say={"content": f"A {name} try"})
        tape.label(name, reward=reward, finished=True)
    tape.label("stranger", run="other", group="task", reward=9)
    page.goto("/ui/groups?run=sides")

    page.get_by_role("link", name="task").click()

    columns = page.locator(".columns > section")
    expect(columns).to_contain_text(["A good try", "A fair try", "A poor try"])
    expect(columns).to_contain_text(["advantage +0.5", "advantage +0", "advantage -0.5"])
    expect(page.get_by_text("The task")).to_have_count(1)
    boxes = [column.bounding_box() for column in columns.all()]
    assert len({box["y"] for box in boxes}) == 1 < len({box["x"] for box in boxes})


def test_a_conversation_shows_its_parts_its_branches_and_each_calls_json(page, tape):
    call = {"reasoning": "I should look.", "tool_calls": [tool_call("c1", '{"at": "sky"}')]}
    result = {"role": "tool", "tool_call_id": "c1", "content": "Blue\n" * 100 + "The last line"}
    turns = [user("What colour?"), {"role": "assistant"} | call, result]
    tape.chat(turns[:1], "/t/talk", say=call)
    tape.chat(turns, "/t/talk", say={"content": "Green."})
    tape.chat(turns, "/t/talk", say={"content": "It is blue."}, seed=7)
    page.goto("/ui/trajectories/talk")

    expect(page.locator(".reasoning")).to_contain_text("I should look.")
    expect(page.locator(".tool_call")).to_contain_text('look c1{"at": "sky"}')
    expect(page.locator(".message").last).to_contain_text(re.compile(r"\d m?s.*It is blue", re.S))
    expect(page.get_by_text("The last line")).to_be_hidden()
    page.get_by_text("All 513 characters").click()
    expect(page.get_by_text("The last line")).to_be_visible()

    page.get_by_role("link", name="call 3 JSON").click()
    expect(page.get_by_role("region", name="Request", exact=True)).to_contain_text('"seed": 7')
    page.go_back()
    page.get_by_role("link", name="Earlier attempt 1 call").click()
    expect(page.locator("#fork + .message")).to_contain_text("Green.")
    expect(page.locator(".conversation")).not_to_contain_text("It is blue.")
    page.get_by_role("link", name="call 2 JSON").click()
    page.get_by_role("link", name="talk").click()
    expect(page.locator(".message:target")).to_contain_text("Green.")


def test_a_sub_agent_is_reached_from_where_it_ran(page, tape):
    session = {"x-claude-code-session-id": "delegating"}
    tape.chat([user("Go")], "", headers=session)
    tape.chat([user("Search")], "", headers=session | {"x-claude-code-agent-id": "helper"})
    tape.chat([user("Go"), says("OK."), user("Found")], "", headers=session)
    page.goto("/ui/trajectories/delegating")

    rows = page.locator(".conversation > *")
    expect(rows).to_contain_text(["Go", "OK.", "Meanwhile: sub-agent", "Found", "OK."])
    rows.get_by_role("link", name="sub-agent").click()
    expect(rows).to_contain_text(["Sub-agent from here on", "Search", "OK."])
    page.get_by_role("link", name="Back to the main conversation").click()
    expect(rows).to_have_count(5)


def test_the_reward_is_set_and_removed_by_keyboard(page, tape):
    tape.chat([user("Go")], "/t/judged")
    page.goto("/ui/trajectories/judged")
    for key in ("Tab", "Enter", "Tab", "Tab"):  # Skip to the content, and pass the way up.
        page.keyboard.press(key)

    page.keyboard.type("-0.25\n")
    expect(page.get_by_role("status")).to_have_text("Saved.")
    assert tape.api("/trajectories/judged")["reward"] == -0.25

    page.get_by_label("Reward").clear()
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("Removed.")
    assert tape.api("/trajectories/judged")["reward"] is None

    page.context.set_offline(True)
    page.keyboard.type("1\n")
    expect(page.get_by_role("status")).to_contain_text("Not saved")


def test_a_reward_is_saved_only_as_it_was_meant_and_only_where_it_belongs(page, tape):
    tape.label("typed", reward=1)
    page.goto("/ui/trajectories/typed")
    field, status = page.get_by_label("Reward"), page.get_by_role("status")

    for typed in ("0,5", "1/2", "1 000", "0x10", "1e999"):
        field.clear()
        field.press_sequentially(f"{typed}\n")
        expect(status).to_contain_text("Not saved: write a number")
    assert tape.api("/trajectories/typed")["reward"] == 1

    field.fill("7")
    expect(status).to_have_text("Not saved yet.")
    page.get_by_role("link", name="Groups").click()
    page.go_back()
    expect(field).to_have_value("1.0")

    tape.delete("/api/v1/trajectories/typed")
    field.press("Enter")
    expect(status).to_have_text("Not saved: this trajectory has been deleted.")
    assert tape.get("/api/v1/trajectories/typed").status_code == 404


def test_thirty_changes_of_system_text_leave_the_records_in_sight(page, tape):
    for minute in range(30):
        tape.chat([{"role": "system", "content": f"At {minute}."}, user("Go")], "/t/timed")

    page.goto("/ui/trajectories/timed?branch=30")

    expect(page.locator(".tree [aria-current]")).to_be_in_viewport()
    page.goto("/ui/trajectories/timed")
    expect(page.get_by_role("link", name=re.compile("^Record 1 "))).to_be_in_viewport()


def test_a_turns_reward_stands_at_its_reply_its_call_and_its_tokens(page, tape):
    tape.chat([user("Go")], "/t/credited")
    tape.chat([user("Go"), says("OK."), user("On")], "/t/credited")
    call = tape.exchanges("credited")[1]["id"]
    tape.patch(f"/api/v1/exchanges/{call}", json={"reward": 0.25, "metadata": {"judge": "tests"}})
    page.goto("/ui/trajectories/credited")

    expect(page.locator(".message:has(.badge.good)")).to_have_id(call)
    expect(page.locator(".badge.good")).to_have_text("turn reward 0.25")
    page.get_by_role("link", name="call 2 JSON").click()
    expect(page.locator(".facts")).to_contain_text(
        re.compile(r"Turn reward\s*0.25\s*judge\s*tests")
    )
    record = open_record(page, tape, "credited")
    page.get_by_role("link", name="0.25").click()
    expect(inspected(page, "position")).to_have_text(str(record["generations"][1]["start"]))


def test_the_admin_key_is_asked_for_and_then_opens_everything(browser, engine, start_tape):
    tape = start_tape(upstream=engine.url, admin_key="sesame")
    tape.chat([user("A secret")], "/t/kept")
    wrong, right = ({"username": "anyone", "password": key} for key in ("barley", "sesame"))

    with watched_page(browser, tape.url, http_credentials=wrong) as page:
        assert page.goto("/ui/trajectories/kept").status == 401
        assert "A secret" not in page.content()
        expect(page.locator("body")).to_contain_text("the --admin-key as the password")
    with watched_page(browser, tape.url, http_credentials=right) as page:
        page.goto("/ui/trajectories/kept")
        expect(page.get_by_text("A secret").last).to_be_visible()
        page.get_by_label("Reward").press_sequentially("1\n")
        expect(page.get_by_role("status")).to_have_text("Saved.")
        page.get_by_role("link", name="Record 1").click()
        expect(inspected(page, "loss")).to_have_text("trained")


def test_a_token_tells_its_id_flags_and_source_to_mouse_and_keyboard(page, tape):
    tape.chat([user("Go")], "/t/told")
    tape.chat([user("Go"), says("OK."), user("On")], "/t/told")
    record = open_record(page, tape, "told")
    first, second = (placed["start"] for placed in record["generations"])

    token(page, first + 1).hover()
    expect(inspected(page, "id")).to_have_text(str(record["token_ids"][first + 1]))
    expect(inspected(page, "logprob")).to_contain_text(f"{record['logprobs'][first + 1]:.4f}")
    expect(inspected(page, "flags")).to_have_text("EXACT SAMPLED ASSISTANT OUTPUT")
    expect(inspected(page, "source")).to_have_text("call 1, reply")

    page.locator("#token-list").press("Home")
    expect(inspected(page, "logprob")).to_have_text("unknown")
    for key, position in (
        ("n", first),
        ("n", second),
        ("ArrowUp", first + 4),
        ("ArrowDown", second),
    ):
        page.keyboard.press(key)
        expect(inspected(page, "position")).to_have_text(str(position))
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_contain_text(record["generations"][1]["exchange_id"])


def test_the_keys_work_at_once_and_after_a_click_on_a_colouring(page, tape):
    tape.chat([user("Go")], "/t/keyed")
    start = open_record(page, tape, "keyed")["generations"][0]["start"]
    expect(inspected(page, "position")).to_have_text(str(start))

    page.keyboard.press("ArrowRight")
    expect(inspected(page, "position")).to_have_text(str(start + 1))
    page.get_by_text("Loss mask").click()
    expect(page.locator("#token-list")).to_be_focused()
    page.keyboard.press("ArrowRight")
    expect(inspected(page, "position")).to_have_text(str(start + 2))

    page.get_by_label("Loss mask").press("ArrowRight")  # By keyboard, the options keep the arrows.
    expect(page.get_by_label("Logprob")).to_be_checked()
    expect(inspected(page, "position")).to_have_text(str(start + 2))


def test_the_inspector_and_its_token_start_on_the_screen(page, tape):
    task = user("A long task.\n" * 500)
    tape.chat([task], "/t/tall", say={"reasoning": "Hm", "content": "OK."})
    tape.chat([task, says("OK."), user("On")], "/t/tall")

    open_record(page, tape, "tall", 1)

    for part in ("#split", "#inspector", "#keys", "#token-list .selected"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)


def test_each_colouring_can_also_be_read_without_colour(page, tape):
    tape.chat([user("Go")], "/t/tinted")
    tape.chat([user("Go"), says("OK."), user("A")], "/t/tinted")
    tape.chat([user("Go"), says("OK."), user("B")], "/t/tinted", say={"content": "🦩"})
    record = open_record(page, tape, "tinted", 1)
    repeated, trained = (token(page, placed["start"]) for placed in record["generations"])
    context, stop = token(page, 0), token(page, len(record["token_ids"]) - 1)

    labels = page.locator("#token-list .stretch").evaluate_all(
        "all => all.map(node => getComputedStyle(node, '::before').content)"
    )
    assert labels == ['"prompt"', '"reply"'] * 2
    for colouring, tokens in (
        ("Loss mask", (context, repeated, trained)),
        ("Logprob", (repeated, trained, stop)),
    ):
        page.get_by_label(colouring).check()
        page.reload()
        expect(trained).to_be_visible()
        lines = {(style(t, "textDecorationLine"), style(t, "textDecorationStyle")) for t in tokens}
        assert len(lines) == len({style(t, "backgroundColor") for t in tokens}) == 3


def test_with_a_tokenizer_tokens_are_text_in_labelled_spans(page, tape):
    text = f"</script>{HOSTILE}\x1b\u202e"
    tape.chat([user(text)], "/t/worded", model=WORDED, say={"reasoning": "Hm", "content": "é\n"})
    tape.chat([user(text), says("é\n"), user("q")], "/t/worded", model=WORDED)
    record = open_record(page, tape, "worded")

    spans = page.locator("#token-list [data-label]").evaluate_all(
        "all => all.map(node => [node.dataset.label, node.textContent])"
    )
    assert spans == [
        ["user", f"</script>{HOSTILE}" + r"\x1b◌◌\u202e"],
        ["reasoning", "<think>Hm</think>"],
        ["text", "◌é↵\n<e>"],
    ]
    token(page, 1).hover()
    expect(inspected(page, "text")).to_have_text('"<"')
    expect(inspected(page, "source")).to_have_text("call 1, messages[0]")
    expect(inspected(page, "flags")).to_have_text("EXACT CONTENT")
    page.get_by_label("Ids").check()
    expect(page.locator("#token-list")).to_have_text(" ".join(map(str, record["token_ids"])))
    page.get_by_role("link", name="Next").click()
    expect(page.locator("#split .parts span")).to_have_text(["<think>", r"\xc3"])


def test_a_split_shows_both_sequences_where_they_part_and_why(page, tape):
    tape.chat([user("Go")], "/t/parted", say={"reasoning": "Hm", "content": "OK."})
    tape.chat([user("Go"), says("OK."), user("On")], "/t/parted")
    before, after = tape.records("parted")
    page.goto("/ui/trajectories/parted")

    page.get_by_role("link", name="new record: reasoning dropped").click()

    expect(page.locator("#split")).to_contain_text("Split: reasoning dropped")
    expect(page.locator("#split")).to_contain_text(after["split_reason"]["advice"])
    place = len(prompt_ids([user("Go")]))
    parting = [str(record["token_ids"][place]) for record in (before, after)]
    expect(page.locator("#split .parts small")).to_have_text(parting)
    page.get_by_role("link", name=f"token {place}").click()
    expect(page.locator("#token-list .selected.parts")).to_have_text(parting[1])
    for key, position in (("Home", 0), ("s", place)):
        page.keyboard.press(key)
        expect(inspected(page, "position")).to_have_text(str(position))


def test_a_record_of_100000_tokens_keeps_only_what_is_near_the_screen_in_detail(page, tape):
    tape.chat([user("One line of twenty.\n" * 5000)], "/t/long")
    record = open_record(page, tape, "long")
    last = len(record["token_ids"]) - 1
    height = page.evaluate("document.body.scrollHeight")

    page.evaluate("scrollTo(0, document.body.scrollHeight / 2)")
    expect(token(page, last // 2)).to_be_attached()
    expect(token(page, 0)).not_to_be_attached()
    assert page.locator("#token-list .token").count() < 5000
    assert page.evaluate("document.body.scrollHeight") == height  # So nothing jumps.
    expect(page.locator("#map .trained")).to_have_count(1)  # Four tokens do not vanish in the map.

    page.locator("#token-list").press("End")
    expect(token(page, last)).to_be_in_viewport()


def test_hostile_text_stays_text_on_every_page(page, tape):
    name = HOSTILE.replace("/", "") + "?#%2F"
    text = f"</script></div>{HOSTILE}\x1b[31m\u202e\ud800\x00"
    call = tool_call(text, text, text)
    messages = [{"role": "system", "content": text}, user(text)]
    reply = {"content": text, "reasoning": text, "tool_calls": [call]}
    base = f"/t/{quote(name)}"
    tools = [{"type": "function", "function": {"name": text}}]
    tape.chat(messages, base, model=text, say=reply, tools=tools)
    tape.chat(messages, base, model=text, fail=text)
    tape.label(quote(name), run=HOSTILE, group=HOSTILE, metadata={HOSTILE: HOSTILE})
    shown = f"</script></div>{HOSTILE}" + r"\x1b[31m\u202e\ud800\x00"

    def check(expected):
        expect(page.locator("main")).to_contain_text(expected)
        assert (
            page.locator("main :is(img, script:not(#token-list-data), [href^=javascript])").count()
            == 0
        )

    page.goto(f"/ui/?run={quote(HOSTILE)}")
    expect(page.get_by_label("Run")).to_have_value(HOSTILE)
    check("Failed calls")
    for link, expected in (
        ("Runs", HOSTILE),
        (HOSTILE, HOSTILE),
        ("Its groups", HOSTILE),
        (HOSTILE, shown),
        (name, shown),
        ("Failed call", shown),
        ("call 2 JSON", "<script>alert(2)</script>"),
        (name, shown),
        ("Record 1", shown),
        ("Trajectories", name),
    ):
        page.get_by_role("link", name=link).first.click()
        check(expected)
    page.goto(f"/ui/trajectories/{quote(name)}")
    page.get_by_label("Reward").press_sequentially("2\n")
    expect(page.get_by_role("status")).to_have_text("Saved.")
    assert [info["reward"] for info in tape.trajectories(run=HOSTILE)] == [2]
    page.goto(f"/ui/?since={quote(HOSTILE)}")
    check("<script>alert(2)</script>")


@pytest.mark.parametrize("system", ["light", "dark"])
def test_the_theme_follows_the_system_until_it_is_switched(page, system):
    def is_dark():
        return int(re.findall(r"\d+", style(page.locator("body"), "backgroundColor"))[0]) < 128

    page.emulate_media(color_scheme=system)
    page.goto("/ui/groups")
    assert is_dark() == (system == "dark")

    page.get_by_role("button", name="Light / dark").click()
    page.reload()

    assert is_dark() == (system == "light")
