"""Two proxies that take alternate turns, with two workers, against one of each."""

import itertools

from tests.support import toy
from tests.support.servers import wait_until
from tests.support.toy import tool_call, user

ROLLOUTS, TURNS = 8, 5


def decide(request):
    """Equal first replies, one tool-call id throughout, and reasoning that splits a record."""
    turn = len(request["messages"]) // 2
    thought = {"reasoning": "Hm."} if turn == 2 else {}
    return {"tool_calls": [tool_call("call_0", f'{{"turn":{turn}}}')]} | thought


def play(proxies):
    conversations = [[user("Go")] for _ in range(ROLLOUTS)]
    for turn, number in itertools.product(range(TURNS), range(ROLLOUTS)):
        messages = conversations[number]
        base = f"/g/named/t/{number}" if number < 2 else ""
        response = proxies[(turn + number) % len(proxies)].chat(messages, base)
        result = {"role": "tool", "content": f"result {number}"}
        messages += [response.json()["choices"][0]["message"], result]


def records_by_workers(tape):
    """Wait on listings, which build nothing, and return the records without their made-up ids."""

    def settled():
        found = tape.trajectories()
        is_whole = sum(t["exchange_count"] for t in found) == ROLLOUTS * TURNS
        return is_whole and all(t["record_count"] is not None for t in found) and found

    def essence(record):
        split = record["split_reason"] or {}
        lists = [record[key] for key in ("token_ids", "logprobs", "flags", "loss_mask")]
        return [record["group"], *lists, split.get("kind"), split.get("token")]

    found = ([essence(record) for record in tape.records(t)] for t in wait_until(settled))
    return sorted(found, key=repr)


def test_the_records_are_the_same(upstream, serve, start_worker, postgres):
    upstream.answer = toy.answering(decide)
    single, shared = postgres.new_database(), postgres.new_database()
    for url in (single, shared, shared):
        start_worker(url)

    with serve(single, "only") as only:
        play([only])
        expected = records_by_workers(only)
    with serve(shared, "one") as one, serve(shared, "two") as two:
        play([one, two])
        found = records_by_workers(one)

    assert [len(records) for records in expected] == [2] * ROLLOUTS
    assert found == expected
