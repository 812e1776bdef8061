"""Native calls in which the server runs tools itself, from the wire to records and rows."""

import pytest

from tests.support import toy_tokenizer
from tests.support.responses import call, result, said, thought
from tests.support.servers import in_thread
from tests.support.toy import user
from tests.support.upstream import Upstream
from tokentape.client.rows import to_rows
from tokentape.model.dump import load_exchange
from tokentape.model.names import new_id
from tokentape.viewer.conversations import main_conversation

SEARCH = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
# The model calls `w`, is told "s", calls `v`, is told "t", and answers "z".
OUTPUT = [call("a", name="w"), result("a", "s"), call("b", name="v"), result("b", "t"), said("z")]
ASKED = "<u>q<a>"
DRAWS = [
    (ASKED, "w{}<e>", [0]),
    (ASKED + "w{}<e><t>s<a>", "v{}<e>", [2]),
    (ASKED + "w{}<e><t>s<a>v{}<e><t>t<a>", "z<e>", [4]),
]
WHOLE = DRAWS[-1][0] + "z<e>"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    settings = {"data_dir": folder, "tokenizer": [str(toy_tokenizer.save(folder / "tokenizer"))]}
    with (
        Upstream() as upstream,
        in_thread(inline=True, upstream=upstream.url, native=True, **settings) as tape,
    ):
        yield upstream, tape


@pytest.fixture
def tape(server):
    """Each test is a caller of its own, so that equal conversations stay apart."""
    server[1].headers["authorization"] = f"Bearer {new_id('key')}"
    return server[1]


@pytest.fixture
def respond(server, tape):
    def respond(output, draws, *, stream=False, **request):
        entries = [
            {
                "prompt_token_ids": ids(prompt),
                "output_tokens": [{"token_id": n, "logprob": -0.5} for n in ids(sampled)],
                "output_indices": indices,
            }
            for prompt, sampled, indices in draws
        ]
        response = {"id": new_id("resp"), "status": "completed", "output": output}
        response["token_generations"] = entries
        last = {"type": "response.completed", "response": response}
        server[0].answer = lambda _, r: r.stream([last]) if stream else r.send(response)
        body = {"model": "policy", "input": "q", "stream": stream} | request
        return tape.post("/v1/responses", json=body).raise_for_status()

    return respond


def ids(text):
    return toy_tokenizer.backend().encode(text).ids


def text(record, mask=None):
    tokens = record["token_ids"]
    kept = [n for n, keep in zip(tokens, mask, strict=True) if keep] if mask else tokens
    return toy_tokenizer.backend().decode(kept, skip_special_tokens=False)


def trained(record):
    return text(record, record["loss_mask"])


def stored(tape, answer):
    exchanges = [load_exchange(exchange) for exchange in tape.exchanges(answer)]
    return exchanges, tape.label(answer, reward=1)


def rows(tape, answer, kind):
    exchanges, labels = stored(tape, answer)
    return to_rows([(labels, exchanges)], kind, {}, as_group=False)


@pytest.mark.parametrize("stream", [False, True])
def test_the_servers_tool_turns_are_context_in_one_record(tape, respond, stream):
    (record,) = tape.records(respond(OUTPUT, DRAWS, stream=stream))

    assert (text(record), trained(record)) == (WHOLE, "w{}<e>v{}<e>z<e>")
    results = [span for span in record["spans"] if span["kind"] == "tool_result"]
    assert [record["token_ids"][s["start"] : s["end"]] for s in results] == [ids("s"), ids("t")]


def test_a_prompt_that_is_not_append_only_starts_a_new_record(tape, respond):
    output = [thought("m"), call("a", name="w"), result("a", "s"), said("z")]
    draws = [(ASKED, "<think>m</think>w{}<e>", [0, 1]), (DRAWS[1][0], "z<e>", [3])]

    first, second = tape.records(respond(output, draws))

    assert (trained(first), trained(second)) == ("<think>m</think>w{}<e>", "z<e>")
    assert text(second) == DRAWS[1][0] + "z<e>"
    assert second["split_reason"]["kind"] == "reasoning_dropped"


@pytest.mark.parametrize("names_previous", [False, True])
def test_the_agents_next_call_continues_the_record(tape, respond, names_previous):
    first = respond(OUTPUT, DRAWS)
    request = {"input": [user("q"), *OUTPUT, user("r")]}
    if names_previous:
        request = {"input": "r", "previous_response_id": first.json()["id"]}

    respond([said("x")], [(WHOLE + "<u>r<a>", "x<e>", [0])], **request)

    (record,) = tape.records(first)
    assert trained(record) == "w{}<e>v{}<e>z<e>x<e>"
    assert record["content_attribution_complete"]


def test_every_view_of_the_conversation_has_the_turns_in_their_order(tape, respond):
    answer = respond(OUTPUT, DRAWS)
    roles = ["user", "assistant", "tool", "assistant", "tool", "assistant"]

    (history,) = tape.api(f"/trajectories/{answer.headers['x-trajectory-id']}/histories")["data"]
    (chat,), (art,) = rows(tape, answer, "openai"), rows(tape, answer, "art")
    page = main_conversation(stored(tape, answer)[0])

    assert [message["role"] for message in history["messages"]] == roles
    assert [message["content"] for message in history["messages"]] == ["q", "", "s", "", "t", "z"]
    assert [message.get("weight") for message in chat["messages"]] == [None, 1] * 3
    calls = art["exchanges"]["chat_completions"]
    assert [len(each["request"]["messages"]) for each in calls] == [1, 3, 5]
    assert ([step.role for step in page.steps], page.children) == (roles, [])


def test_a_hosted_tool_has_no_chat_form_but_its_rollout_is_still_one_record(tape, respond):
    output = [SEARCH, said("z")]
    draws = [(ASKED, "w<e>", [0]), (ASKED + "w<e><t>s<a>", "z<e>", [1])]
    first = respond(output, draws)

    later = (draws[1][0] + "z<e><u>r<a>", "x<e>", [0])
    respond([said("x")], [later], input=[user("q"), *output, user("r")])

    (record,) = tape.records(first)
    assert (trained(record), record["attribution_failure"]) == (
        "w<e>z<e>x<e>",
        "unsupported_content",
    )
    assert set(rows(tape, first, "openai").left_out) == {"no_chat_form"}
