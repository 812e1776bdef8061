import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tokentape import TokenFlag
from tokentape.tokenization.outlines import Runs

FLAGS = st.lists(st.sampled_from([0, 1, 3]), max_size=12).map(lambda v: np.array(v, np.uint8))


@given(FLAGS, FLAGS, st.integers(0, 12))
def test_runs_behave_like_the_flags_that_they_stand_for(flags, tail, at):
    runs, at = Runs.of_flags(flags), min(at, len(flags))

    changed, expected = runs.replaced_from(at, tail), Runs.of_flags(np.append(flags[:at], tail))

    assert (runs.length, runs.flags(at).tolist()) == (len(flags), flags[at:].tolist())
    assert [part.tolist() for part in changed] == [part.tolist() for part in expected]
    assert runs.flagged(TokenFlag.SAMPLED, [(at, len(flags))]) == (flags[at:] == 3).sum()
