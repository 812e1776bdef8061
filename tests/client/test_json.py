import json
import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.draws import A, B, draw
from tokentape import Trajectory, TrajectoryGroup

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.just("NaN")
KEYS = st.sampled_from(["a", "0", "reward", "non_finite"])
VALUES = st.recursive(SCALARS, lambda v: st.lists(v) | st.dictionaries(KEYS, v), max_leaves=6)


def through_text(item):
    return type(item).from_json(json.dumps(item.to_json(), allow_nan=False))


def test_a_group_survives_strict_json_with_its_nans():
    unknown = {"logprobs": np.array([-0.5, math.nan, -math.inf])}
    member = Trajectory(
        [draw(*A, generation=unknown, request={"temperature": math.inf}), draw(*B)],
        reward=math.nan,
        metrics={"kl": math.nan, "turns": 2},
    )
    group = TrajectoryGroup([member], id="task", metrics={"spread": -math.inf})

    read = through_text(group)

    assert read == group == pickle.loads(pickle.dumps(group))
    assert read.metrics == {"spread": -math.inf}
    assert math.isnan(read[0].reward) and math.isnan(read[0].metrics["kl"])
    np.testing.assert_array_equal(read[0].exchanges[0].generations[0].logprobs, unknown["logprobs"])


@given(st.dictionaries(KEYS, VALUES, max_size=2))
def test_metadata_comes_back_as_it_was_at_any_depth(metadata):
    assert repr(through_text(Trajectory(metadata=metadata)).metadata) == repr(metadata)


def test_a_nan_is_read_from_null_and_from_its_name():
    dumped = Trajectory([draw(*A)]).to_json() | {"reward": "NaN", "metrics": {"kl": "NaN"}}
    dumped["exchanges"][0]["generations"][0]["logprobs"] = [None, "NaN", -1]

    read = Trajectory.from_json(dumped)

    assert np.isnan([read.reward, read.metrics["kl"]]).all()
    assert np.isnan(read.exchanges[0].generations[0].logprobs).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("[]", "it is a list"), ("{}", "it lacks 'exchanges'"), ("{", "Expecting property name")],
)
def test_other_json_is_refused_with_the_cause(text, cause):
    with pytest.raises(ValueError, match=f"not the JSON of a trajectory: {cause}"):
        Trajectory.from_json(text)
