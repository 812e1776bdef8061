from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.responses import PATCH_TOOL
from tests.support.toy import user
from tokentape.model import jsonio
from tokentape.protocols import sse
from tokentape.protocols.messages import MESSAGES
from tokentape.protocols.replies import Reply
from tokentape.protocols.responses import RESPONSES

TEXTS = st.sampled_from([None, "", " ", "a", '%d"', "\ud83d", "{}"])
FRAGMENTS = st.builds(
    lambda index, name, text: {
        "index": index,
        "id": f"call_{index}",
        "function": {"name": name, "arguments": text},
    },
    st.integers(0, 2),
    st.sampled_from([None, "look", "patch"]),
    TEXTS,
)
FIELDS = dict.fromkeys(("content", "reasoning", "reasoning_content", "refusal"), TEXTS)
DELTAS = st.fixed_dictionaries(
    {}, optional=FIELDS | {"tool_calls": st.lists(FRAGMENTS, max_size=2)}
)


def events_of(wire, request, deltas):
    translation = wire.translate(request, None)
    stream = b"".join(translation.events({"choices": [{"delta": delta}]}) for delta in deltas)
    stream += translation.last_events({"choices": [{"finish_reason": "stop"}]}, None)
    return [(event.name, jsonio.loads(event.data)) for event in sse.Parser().feed(stream)]


@pytest.mark.parametrize(
    ("wire", "body"),
    [(MESSAGES, {"messages": [user("Hi")]}), (RESPONSES, {"input": "Hi", "tools": [PATCH_TOOL]})],
    ids=["messages", "responses"],
)
@given(st.lists(st.tuples(DELTAS, st.integers(1, 3)), max_size=6))
def test_the_short_way_gives_the_events_of_the_long_way(wire, body, runs):
    deltas = [delta for delta, count in runs for _ in range(count)]
    with (
        patch("time.time", lambda: 1),
        patch("tokentape.model.clock.now", lambda: 1),
        patch("os.urandom", bytes),
    ):
        short = events_of(wire, body, deltas)
        with patch.object(Reply, "extend", lambda *_: ""):
            assert events_of(wire, body, deltas) == short
