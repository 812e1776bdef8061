"""Two trainers take batches from two replicas while all four are killed again and again."""

import json
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest

from tests.support.postgres import free_port
from tests.support.servers import as_process, wait_until
from tests.support.toy import user

SIZE, GROUPS_IN_A_BATCH = 2, 2

# Its log is its checkpoint, and it takes the last step's batch again after a restart.
TRAINER = """
import json, pathlib, random, sys, time, tokentape
log, count = pathlib.Path(sys.argv[1]), int(sys.argv[2])
clients = list(map(tokentape.Client, sys.argv[3:]))
lines = log.read_text().splitlines()
step = json.loads(lines[-1])[0] if lines else 0
while True:
    try:
        batch = random.choice(clients).batch(f"{log.stem}-{step}", run="r", groups=count, wait=0.3)
    except tokentape.TokentapeError:
        time.sleep(0.02)
        continue
    rows = [[r["group"], r["id"], r["reward"], r["token_ids"].tolist()] for r in batch.rows]
    with log.open("a") as file:
        file.write(json.dumps([step, rows]) + "\\n")
    step += 1
"""


def persist(urls, method, path, **options):
    def attempt():
        with suppress(httpx.HTTPError):
            url = random.choice(urls) + path
            return httpx.request(method, url, verify=False, **options).raise_for_status()

    return wait_until(attempt)


def roll_out(urls, group):
    persist(urls, "PATCH", f"/api/v1/groups/{group}?run=r", json={"size": SIZE})
    for member in range(SIZE):
        name, body = f"{group}-{member}", {"model": "policy", "messages": [user(group)]}
        persist(urls, "POST", f"/r/r/g/{group}/t/{name}/v1/chat/completions", json=body)
        labels = {"reward": member, "finished": True, "group": group}
        persist(urls, "PATCH", f"/api/v1/trajectories/{name}?run=r", json=labels)


@pytest.mark.parametrize("kills", [4, pytest.param(100, marks=pytest.mark.long)])
def test_every_complete_group_is_in_exactly_one_batch(upstream, postgres, tmp_path, kills):
    db, rng = postgres.new_database(), random.Random(kills)
    ports = [free_port(), free_port()]
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    logs = [tmp_path / f"{name}.log" for name in ("left", "right")]
    groups = [f"g{number}" for number in range(kills * 3 * GROUPS_IN_A_BATCH)]

    def start(stack, number):
        if number < 2:
            options = [f"--port={ports[number]}", f"--data-dir={tmp_path}/{number}", f"--db={db}"]
            options += [f"--upstream={upstream.url}", "--no-worker"]
            return stack.enter_context(as_process(tmp_path / f"proxy{number}", *options)).process
        logs[number - 2].touch()
        command = [sys.executable, "-c", TRAINER, logs[number - 2], str(GROUPS_IN_A_BATCH), *urls]
        process = stack.enter_context(subprocess.Popen(command))
        stack.callback(process.kill)
        return process

    def steps():
        lines = ((log.stem, line) for log in logs for line in log.read_text().split("\n")[:-1])
        return [(trainer, *json.loads(line)) for trainer, line in lines]

    def trained():
        return {row[0] for _, _, rows in steps() for row in rows}

    with ExitStack() as stack, ThreadPoolExecutor(4) as agents:
        processes = [start(stack, number) for number in range(4)]
        victims = [number for _ in range(kills // 4) for number in rng.sample(range(4), 4)]
        for turn, victim in enumerate(victims):
            before = len(trained())
            rollouts = [agents.submit(roll_out, urls, group) for group in groups[turn::kills]]
            wait_until(lambda: len(trained()) > before)  # noqa: B023
            time.sleep(rng.uniform(0, 0.05))
            processes[victim].kill()
            processes[victim].wait()
            processes[victim] = start(stack, victim)
            for rollout in rollouts:
                rollout.result()
        wait_until(lambda: trained() == set(groups))
        batches = persist(urls, "GET", "/api/v1/batches?limit=1000").json()["data"]

    by_name = {}
    for trainer, step, rows in steps():
        assert by_name.setdefault(f"{trainer}-{step}", rows) == rows
    in_batches = Counter(group["id"] for batch in batches for group in batch["groups"])
    in_steps = Counter(group for rows in by_name.values() for group in {row[0] for row in rows})
    assert in_batches == in_steps == Counter(groups)
    assert {batch["name"] for batch in batches} == by_name.keys()
    assert all(len(rows) >= SIZE * GROUPS_IN_A_BATCH for rows in by_name.values())
    print(f"{len(batches)} batches, of which {len(steps()) - len(batches)} were read again.")
