import io

import pytest

from tokentape.formats.rewards import IdKind, read_rewards
from tokentape.formats.textfiles import InputError, decoded

CSV = "trajectory_id,reward\ncafé,0.5\n007,-1\n"
JSONL = '{"trajectory_id": "café", "reward": 0.5}\n{"trajectory_id": "007", "reward": -1}\n'


def read(data):
    return read_rewards(decoded(io.BytesIO(data.encode() if isinstance(data, str) else data)))


@pytest.mark.parametrize(
    "data",
    [
        *(
            text.replace("\n", end).encode(encoding)
            for text in (CSV, JSONL)
            for end, encoding in [("\r\n", "utf-8-sig"), ("\r", "utf-16"), ("\n\n", "utf-16-be")]
        ),
        JSONL.encode("utf-32"),
        CSV.encode("utf-16-le"),
        CSV.encode("cp1252"),
        "Étape 3\n".encode("utf-8-sig") + CSV.encode("cp1252"),
        CSV.replace(",", "\t"),
        CSV + ",\n\x1a",
        "Step 3\n\n" + CSV,
        "Trajectory ID;REWARD\ncafé;0,5\n007;-1",
        "sep=;\ntrajectory_id;reward;\ncafé;0,500;\n007;−1;",
        'reward, note, TrajectoryId\n"0,5","two\nlines",café\n-1e0, , 007',
        "trajectory_id,reward\ncafé,0.5\n\ufefftrajectory_id,reward\n007,-1\n",
        JSONL.replace("reward", "Reward").replace("0.5", '"0.5"'),
        "[\n" + JSONL.replace("}\n{", "},\n{") + "]",
        JSONL.replace(", ", ",\n  "),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(data):
    assert [(r.kind, r.id, r.value) for r in read(data)] == [
        (IdKind.TRAJECTORY, "café", 0.5),
        (IdKind.TRAJECTORY, "007", -1),
    ]


@pytest.mark.parametrize("text", ["1,234.5", "1.234,5", "1\xa0234,5", "1'234.5", "１２３４．５"])
def test_a_number_that_can_mean_only_one_thing_is_read(text):
    assert [reward.value for reward in read(f"id\treward\na\t{text}")] == [1234.5]


def test_a_row_may_name_a_response_and_a_reward_may_be_a_truth_value_or_blank():
    rewards = read("trajectory_id,response_id,reward\na,,TRUE\n,chatcmpl-1,0\nb,,\n")

    assert [(r.line, r.kind, r.id, r.value) for r in rewards] == [
        (2, IdKind.TRAJECTORY, "a", 1),
        (3, IdKind.RESPONSE, "chatcmpl-1", 0),
        (4, IdKind.TRAJECTORY, "b", None),
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("\n", "the file is empty"),
        (b"PK\x03\x04", "save it as CSV"),
        ("name,score\na,1", "line 1: no header names the columns"),
        ("id,reward,Reward\na,1,2", "line 1: 'reward' is there twice"),
        ("id,reward\n\na,good", "line 3: the reward 'good' is no plain"),
        ("id,reward\na,NaN", "line 2: the reward 'NaN'"),
        ("id,reward\na,1e999", "line 2: the reward '1e999'"),
        ("id,reward\na,0,5", "line 2: .* Put a decimal comma in quotes"),
        ('id,reward\na,"1,234"', "line 2: .* ambiguous. Write 1234 or 1.2340"),
        ("id;reward\na;0,5\nb;1.234", "line 3: .* ambiguous"),
        ('id,reward\n"a,1\nb,2\n', "line 2: a quote is not closed"),
        ("id;reward\na;1,234.5\nb;1,234", "line 3: .* ambiguous"),
        ("id,reward\na,5²", "line 2: the reward '5²'"),
        ("# step 3\n" + JSONL, "line 1: this is not JSON"),
        ("id,reward\n,1", "line 2: there is no id"),
        ('{"id": "a"}', "line 1: there is no reward"),
        ('{"id": "a", "reward": [1]}', "line 1: the reward"),
        (JSONL + '{"id": "a", "rew', "line 3: this is not JSON"),
        (JSONL.encode("cp1252"), "line 1: this is not UTF-8"),
        ("[\n" + JSONL, "the array is not closed"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused_with_its_line(data, message):
    with pytest.raises(InputError, match=message):
        read(data)
