import base64
import random
from collections import Counter
from contextlib import closing
from importlib import metadata

import pytest

from tests.images import seeing
from tests.support import week, wired
from tests.support.conversations import says
from tests.support.draws import A, B, draw
from tests.support.exports import Store, index_of, latest, manifest_of, rows_of
from tests.support.pictures import encoded
from tests.support.toy import user
from tests.support.vocabularies import folder
from tests.support.week import PLACES, VALUES, add, everything_in, leaked, ticket
from tokentape.capture_store.database import Database
from tokentape.capture_store.trajectories import delete_trajectories
from tokentape.cli.output import CommandError
from tokentape.formats.registry import Format
from tokentape.model.exchange import Protocol, Status
from tokentape.model.messages import text_of

OWN = f"--sensitive-pattern={week.ACCOUNT_PATTERN}"
REDACT, LEAVE_OUT = ["--sensitive=redact", OWN], ["--sensitive=leave-out", OWN]
ALLOWED = [
    (format, mode)
    for format in Format
    for mode in ("redact", "leave-out")
    if (format, mode) != (Format.EXCHANGES, "redact")
]
MAIL = "ann.lee@mail.example"
NO_IDS = {"prompt_token_ids": None, "token_ids": None, "logprobs": None}


def drawn(kind):
    return VALUES[kind](random.Random(kind))


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A store with a value in each place, and its tickets."""
    home = tmp_path_factory.mktemp("planted")
    with closing(Database(url := f"sqlite:///{home}/data/tokentape.db")) as database:
        store, tickets = Store(database, url, home), list(week.week(len(PLACES) * 3 // 2))
        add(store, *tickets)
        yield store, tickets


def test_without_cleaning_every_planted_value_is_seen_in_the_files(planted):
    store, tickets = planted

    found = leaked(tickets, everything_in(store.export("--format=exchanges")))

    assert sorted(place for place, _ in found) == sorted(PLACES)


# The other RL formats differ from trl-grpo only in their numbers. The week below has them.
@pytest.mark.parametrize(
    ("format", "mode"), [pair for pair in ALLOWED if pair[0] not in ("verl", "slime", "tinker")]
)
def test_no_planted_value_is_in_any_file(planted, format, mode):
    store, tickets = planted

    run = store.export(f"--format={format}", f"--sensitive={mode}", OWN)

    assert leaked(tickets, everything_in(run)) == []
    written = {entry["trajectory_id"] for entry in index_of(run) if entry["rows"]}
    assert written >= {one.name for one in tickets if not one.planted} or format == "dpo"
    assert rows_of(run)


@pytest.mark.long
@pytest.mark.timeout(3000)
def test_no_planted_value_of_a_week_is_in_any_night(store):
    tickets, home, rows = [], store.out, Counter()
    for night in range(7):
        tickets += (new := list(week.week(30, start=30 * night, seed=5 * night)))
        add(store, *new)
        for format, mode in ALLOWED:
            store.out = home / (name := f"{format} {mode}")
            options = [f"--format={format}", f"--sensitive={mode}", OWN, "--eval-fraction=0.2"]
            rows[name] += len(rows_of(store.export(*options, "--dedupe", f"--cursor={name}")))

    assert all(rows.values())
    assert len({one.planted[:2] for one in tickets if one.planted}) == len(PLACES) * len(VALUES)
    assert {out.name: leaked(tickets, everything_in(out)) for out in home.iterdir()} == {
        f"{format} {mode}": [] for format, mode in ALLOWED
    }


def test_the_manifest_counts_the_finds_and_redacting_keeps_every_trajectory(planted):
    store, tickets = planted
    unwritten = ("request's user", "request's metadata")
    held = [one.planted for one in tickets if one.planted and one.planted[0] not in unwritten]

    redacted, left = (store.export("--format=trl-sft", *mode) for mode in (REDACT, LEAVE_OUT))

    for run in (redacted, left):
        assert manifest_of(run)["finds"] == Counter(kind for _, kind, _ in held)
    assert all(entry["rows"] for entry in index_of(redacted))
    assert manifest_of(redacted)["redacted"] == len(held)
    assert manifest_of(left)["left_out"] == {"sensitive": len(held)}


def test_a_redacted_row_is_the_row_of_the_conversation_with_placeholders(sqlite_store):
    def with_values(number, first, second, card):
        made = ticket(0, f"I am {first}, or {second}.")
        made.name = f"t{number}"
        PLACES["number in arguments"](made, card)
        PLACES["reply"](made, first.upper() if "@" in first else first)
        return made

    secret = with_values(1, MAIL, "bo@mail.example", drawn("card"))
    add(sqlite_store, secret, with_values(2, "[EMAIL_1]", "[EMAIL_2]", "[CARD_1]"))

    rows = rows_of(sqlite_store.export("--format=trl-sft", *REDACT))

    redacted, served = (
        [(row["input_ids"], row["labels"]) for row in rows if row["trajectory_id"] == name]
        for name in ("t1", "t2")
    )
    assert redacted == served
    assert len(served) == 2  # The template drops the earlier reasoning.


def test_a_redacted_record_is_edited_and_no_rl_format_takes_it(sqlite_store):
    labelled = ticket(1)
    labelled.labels["metadata"] = {"customer": MAIL}
    add(sqlite_store, ticket(0, f"I am {MAIL}."), labelled)

    records = rows_of(sqlite_store.export(*REDACT))
    rl = sqlite_store.export("--format=verl", *REDACT)

    edited = [row for row in records if row["trajectory_id"] == "ticket-0"]
    assert [row["edited"] for row in records] == [True, True, False, False]
    assert not any(flag & 3 for row in edited for flag in row["flags"])
    assert [row["top_token_ids"] for row in edited] == [None, None]
    assert edited[1]["split_reason"]["kind"] == "reasoning_dropped"
    assert manifest_of(rl)["left_out"] == {"edited": 1}
    # A value in a label leaves the tokens exact.
    assert {row["trajectory_metadata"] for row in rows_of(rl)} == {'{"customer":"[EMAIL_1]"}'}


def test_a_value_that_its_context_gave_away_is_replaced_where_it_stands_alone(sqlite_store):
    made = ticket(0, "My password is Tr0ub4dor, and my phone +1 415 555 2671.")
    made.messages[4] = says("Tr0ub4dor works. I sent a text to 4155552671.", "Tell them.")
    made.name = made.labels["group"] = "4155552671"
    add(sqlite_store, made)

    run = sqlite_store.export("--format=openai", "--cursor=nightly", *REDACT)
    with sqlite_store.database.writing() as write:
        delete_trajectories(write, [made.name])
    withdrawal = sqlite_store.export("--format=openai", "--cursor=nightly", *REDACT)

    (row,) = rows_of(run)
    assert row["messages"][4]["content"] == "[CREDENTIAL_1] works. I sent a text to [PHONE_1]."
    assert row["trajectory_id"] == index_of(withdrawal)[0]["trajectory_id"]
    assert "4155552671" not in everything_in(sqlite_store.out)


def test_a_sensitive_name_has_one_stand_in_over_a_cursors_nights(store):
    made = ticket(0)
    made.name = MAIL
    add(store, made)
    store.export("--cursor=nightly", *REDACT)
    store.add(MAIL, reward=5)
    store.export("--cursor=nightly", *REDACT)

    rows = latest(store.out)
    other = rows_of(store.export("--cursor=other", *REDACT))

    assert [row["reward"] for row in rows] == [5, 5]
    assert rows[0]["trajectory_id"] != other[0]["trajectory_id"]
    assert MAIL not in everything_in(store.out)


@pytest.mark.parametrize("question", ["Hello.", f"I am {MAIL}."])
def test_a_value_that_only_rendering_joins_is_left_out(sqlite_store, question):
    key = drawn("credential")
    asked = [user(question), says(f"Use {key[:3]}")]
    request = {"messages": asked, "continue_final_message": True}
    reply = {"content": key[3:]}
    sqlite_store.add("t", draw(*A, request=request, reply=reply, generation=NO_IDS))
    options = ["--format=trl-sft", f"--tokenizer={folder('qwen3')}"]
    assert key in everything_in(sqlite_store.export(*options))

    for more in (REDACT, LEAVE_OUT, [*REDACT, "--format=openai"]):
        assert manifest_of(sqlite_store.export(*options, *more))["left_out"] == {"sensitive": 1}


def test_a_value_that_a_completion_finishes_is_left_out(sqlite_store):
    key = drawn("credential")
    parts = {"request": {"prompt": f"Use {key[:3]}"}, "reply": {"content": key[3:]}}
    sqlite_store.add("t", draw(*A, **parts, generation=NO_IDS, protocol=Protocol.COMPLETIONS))
    own = f"--tokenizer={folder('qwen3')}"
    assert key in everything_in(sqlite_store.export(own))

    assert [rows_of(sqlite_store.export(own, *mode)) for mode in (REDACT, LEAVE_OUT)] == [[], []]


def test_a_failed_call_to_an_unknown_model_does_not_stop_the_export(sqlite_store):
    fields = {"protocol": Protocol.COMPLETIONS, "status": Status.ERROR, "model": "mistyped"}
    (made := ticket(0)).more = [draw([], request={"prompt": [5, 9]}, **fields)]
    add(sqlite_store, made)

    assert len(rows_of(sqlite_store.export("--format=trl-sft", *REDACT))) == 2


def test_what_the_servers_own_tool_answered_is_searched(sqlite_store):
    asks = {"type": "function_call", "call_id": "c", "name": "find", "arguments": "{}"}
    answer = {"type": "function_call_output", "call_id": "c", "output": MAIL}
    output = [asks, answer, wired.said("Found.")]
    sqlite_store.add("t", wired.responses("Who?", output, (*A, [0]), (*B, [2])))
    assert MAIL in everything_in(sqlite_store.export("--format=openai"))

    for mode, reason in ((REDACT, "no_chat_form"), (LEAVE_OUT, "sensitive")):
        run = sqlite_store.export("--format=openai", *mode)
        assert (rows_of(run), manifest_of(run)["left_out"]) == ([], {reason: 1})


def test_a_call_in_another_protocol_is_redacted_as_chat(sqlite_store):
    asked = [user([{"type": "text", "text": f"I am {MAIL}."}])]
    sqlite_store.add("t", wired.messages(asked, f"Hello {MAIL}.", *A, system=f"Ask {MAIL}."))

    (row,) = rows_of(sqlite_store.export("--format=openai", *REDACT))

    assert list(map(text_of, row["messages"])) == [
        f"{words} [EMAIL_1]." for words in ("Ask", "I am", "Hello")
    ]


def test_the_options_are_environment_variables(sqlite_store, monkeypatch):
    sqlite_store.add("t", draw(*A, request={"messages": [user("Ann Lee or Bo")]}))
    monkeypatch.setenv("TOKENTAPE_SENSITIVE", "redact")
    monkeypatch.setenv("TOKENTAPE_SENSITIVE_PATTERN", r"Ann\sLee Bo")

    (row,) = rows_of(sqlite_store.export("--format=openai"))

    assert row["messages"][0]["content"] == "[CUSTOM_1] or [CUSTOM_2]"


def test_without_the_extra_the_message_names_it(sqlite_store, monkeypatch):
    def missing(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", missing)

    with pytest.raises(CommandError, match=r"is not installed.*tokentape\[sensitive\]"):
        sqlite_store.export(*REDACT)


def test_an_image_is_not_read_as_text(sqlite_store):
    pixels = base64.b64encode(f" {drawn('credential')} ".encode() * 40).decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{pixels}"}}
    request = {"messages": [user([image, {"type": "text", "text": f"I am {MAIL}."}])]}
    sqlite_store.add("t", draw(*A, request=request, reply={"content": "Hello."}))

    run = sqlite_store.export("--format=openai", *REDACT)

    (row,) = rows_of(run)
    assert row["messages"][0]["content"] == [image, {"type": "text", "text": "I am [EMAIL_1]."}]
    assert manifest_of(run)["finds"] == {"email": 1}


@pytest.mark.parametrize("format", ["records", "trl-sft", "art"])
def test_included_images_bring_no_value_along(sqlite_store, format):
    store, picture = sqlite_store, seeing.A
    store.add("in the text", seeing.call(seeing.shows(picture, f"I am {MAIL}.")))
    store.add("in a label", seeing.call(seeing.shows(picture, "Go")), metadata={"by": MAIL})
    options = [f"--format={format}", "--include=images", f"--tokenizer={folder('qwen3.5')}"]
    options += ["--file-type=jsonl"]
    assert len(rows_of(store.export(*options))) == 2

    run = store.export(*options, *REDACT)

    (row,) = rows_of(run)
    assert row["trajectory_id"] == "in a label" and encoded(picture) in str(row)
    assert MAIL not in everything_in(run, "qwen3.5")
    assert manifest_of(run)["left_out"] == {"edited" if format == "art" else "not_rendered": 1}


def test_the_manifest_and_the_card_quote_no_filter_and_no_pattern(sqlite_store):
    made = ticket(0)
    made.labels |= {"metadata": {"code": "violet"}, "run": MAIL}
    add(sqlite_store, made)
    options = ["--metadata=code=violet", "--q=my refund", f"--run={MAIL}", f"--cursor={MAIL}"]

    run = sqlite_store.export(*options, *LEAVE_OUT, "--sensitive-pattern=Ann Lee|violet")

    assert manifest_of(run)["filters"].keys() == {"metadata", "q", "run"}
    assert not any(
        word in everything_in(run) for word in ("violet", "my refund", "Ann Lee", MAIL, "ACCT")
    )


def test_harmless_values_stay_and_patterns_come_from_a_file(sqlite_store, tmp_path):
    add(sqlite_store, ticket(0, f"Write to help@shop.example, for Zoë Adler, {MAIL}."))
    (patterns := tmp_path / "names.txt").write_bytes("\r\nZoë Adler \r\n".encode("utf-16"))
    options = [f"--sensitive-patterns-file={patterns}", r"--harmless-pattern=.*@shop\.example"]

    (row,) = rows_of(sqlite_store.export("--format=openai", *REDACT, *options))

    assert row["messages"][1]["content"] == "Write to help@shop.example, for [CUSTOM_1], [EMAIL_1]."


@pytest.mark.parametrize("line", ['"ACCT-\\d{6,8}"', "'Ann Lee'", "# Accounts", "#"])
def test_a_line_of_patterns_in_quotes_or_a_comment_is_refused(sqlite_store, tmp_path, line):
    (patterns := tmp_path / "names.txt").write_text(f"#\\d+\n{line}\n")

    with pytest.raises(CommandError, match="line 2: the file takes no comments, and no quotes"):
        sqlite_store.export(*REDACT, f"--sensitive-patterns-file={patterns}")


def test_a_cursor_refuses_other_cleaning(sqlite_store):
    add(sqlite_store, ticket(0))
    sqlite_store.export("--cursor=nightly", *REDACT)

    for options, cause in [([], "sensitive"), (REDACT[:1], "patterns")]:
        with pytest.raises(CommandError, match=f"made with {cause}"):
            sqlite_store.export("--cursor=nightly", *options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--format=exchanges", *REDACT], "cannot be redacted"),
        ([OWN], "need --sensitive"),
        ([*REDACT, "--sensitive-pattern=("], "no regular expression"),
        ([*REDACT, "--sensitive-pattern=a*"], "matches an empty text"),
        ([*REDACT, "--phone-region=UK"], "such as GB, not 'UK'"),
        ([*REDACT, "--sensitive-patterns-file=missing.txt"], "No such file"),
        (LEAVE_OUT, "does not say which tokenizer 'policy' uses.* pass --tokenizer"),
    ],
)
def test_what_cannot_be_made_safe_is_refused(sqlite_store, options, cause):
    sqlite_store.add("t", draw(*A))

    with pytest.raises(CommandError, match=cause) as refused:
        sqlite_store.export(*options)

    assert refused.value.status == 2
    assert not list(sqlite_store.out.glob("*"))


def test_ids_are_not_read_with_another_models_tokenizer(sqlite_store):
    add(sqlite_store, ticket(0))

    with pytest.raises(CommandError, match="does not spell those of 'policy'"):
        sqlite_store.export(*LEAVE_OUT, f"--tokenizer={folder('qwen3.5')}")
