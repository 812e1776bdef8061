import itertools
import random
from collections import Counter

import pytest

from tests.support import killing, toy
from tests.support.draws import A, draw
from tests.support.exports import index_of, latest, rows_of, runs_in
from tests.support.servers import as_process

EXPORT_CODE = ("export/run.py", "export/files.py", "capture_store/export_cursors.py")


@pytest.mark.long
def test_a_kill_at_any_step_of_publishing_leaves_all_or_nothing(sqlite_store):
    store = sqlite_store
    store.add("a", draw(*A))
    outcomes = Counter()

    for lines in itertools.count():
        out = store.out / str(lines)
        arguments = ["export", out, f"--cursor={lines}", *store.options]
        if not killing.was_killed(killing.start(arguments, lines=lines, of="export/files.py")):
            break
        published = runs_in(out)
        assert [path.parent for path in out.glob("*/*.parquet")] == published
        outcomes[len(published)] += 1

        store.command(*arguments[:3])

        (folder,) = out.iterdir()
        assert published in ([], [folder])
        assert len(rows_of(folder)) == 1

    assert outcomes.keys() == {0, 1}


class Rollouts:
    """Makes random calls and labels, and knows what the store must then hold."""

    def __init__(self, chance):
        self.chance, self.messages, self.rewards = chance, {}, {}

    def act(self, tape):
        number = self.chance.randrange(12)
        name, action = f"t{number:02}", self.chance.random()
        if name not in self.messages or action < 0.5:
            messages = self.messages.setdefault(name, [])
            messages.append(toy.user(str(self.chance.random())))
            reply = tape.chat(messages, f"/g/{_group_of(name)}/t/{name}")
            messages.append(reply.json()["choices"][0]["message"])
        elif action < 0.93:
            self.rewards[name] = self.chance.randrange(4)
            tape.label(name, reward=self.rewards[name], finished=self.chance.random() < 0.7)
        else:
            assert tape.delete(f"/api/v1/trajectories/{name}").is_success
            del self.messages[name]
            self.rewards.pop(name, None)

    def expected(self):
        return [
            (name, toy.prompt_ids(messages)[:-1], self.rewards.get(name), self._advantage(name))
            for name, messages in sorted(self.messages.items())
        ]

    def _advantage(self, name):
        if name not in self.rewards:
            return None
        peers = [r for other, r in self.rewards.items() if _group_of(other) == _group_of(name)]
        return pytest.approx(self.rewards[name] - sum(peers) / len(peers))


def _group_of(name):
    return int(name[1:]) % 3


@pytest.mark.parametrize(
    ("seed", "servers", "exports"),
    [(0, 2, 8), *(pytest.param(seed, 5, 20, marks=pytest.mark.long) for seed in (1, 2))],
)
def test_calls_rewards_exports_and_kills_end_with_every_final_state_once(
    store, upstream, tmp_path, seed, servers, exports
):
    chance = random.Random(seed)
    rollouts, kills, order, reach = Rollouts(chance), Counter(), [], 1500
    nightly = ["export", store.out, "--cursor=nightly", "--format=slime", "--shard-mb=0.02"]

    def note_new_run():
        order.extend(set(runs_in(store.out)) - set(order))

    for _ in range(servers):
        with as_process(tmp_path / "log", f"--upstream={upstream.url}", *store.options) as tape:
            for _ in range(exports):
                arguments = [*nightly, f"--idle={chance.choice([0, 900])}", *store.options]
                child = killing.start(arguments, lines=int(chance.random() * reach), of=EXPORT_CODE)
                for _ in range(chance.randrange(1, 10)):
                    rollouts.act(tape)
                kills[was_killed := killing.was_killed(child)] += 1
                # It follows an export's length, so that kills fall in every step and some miss.
                reach *= 1.2 if was_killed else 0.7
                note_new_run()
            rollouts.act(tape)
            tape.process.kill()
    store.command(*nightly, "--idle=0")
    note_new_run()

    found = [
        (r["trajectory_id"], r["tokens"], r["reward"], r["advantage"]) for r in latest(store.out)
    ]
    assert found == rollouts.expected()
    assert sorted(store.out.iterdir()) == sorted(order)
    newest = Counter()
    for folder in order:
        entries = index_of(folder)
        written = [(row["trajectory_id"], row["revision"]) for row in rows_of(folder)]
        assert written == [(e["trajectory_id"], e["revision"]) for e in entries if e["rows"]]
        for entry in entries:
            assert entry["revision"] > newest[entry["trajectory_id"]]
            newest[entry["trajectory_id"]] = entry["revision"]
    assert kills[True] and kills[False]
