"""Recognizing replies that an agent never used."""

from collections import defaultdict

import numpy as np

from tokentape.tokenization.histories.tree import Turn

REPLACED_RETRY = "replaced_retry"


def replaced_turns(turns: list[Turn]) -> set[Turn]:
    """Return the turns that nothing continues and whose very call was made again later."""
    continued = {turn.exchange.parent_id for turn in turns}
    by_length = defaultdict(list)
    for turn in turns:
        by_length[len(turn.prompt)].append(turn)
    return {
        turn
        for turn in turns
        if not turn.is_continued
        and turn.exchange.id not in continued
        and any(_repeats(later, turn) for later in by_length[len(turn.prompt)])
    }


def _repeats(later: Turn, turn: Turn) -> bool:
    one, other = later.exchange, turn.exchange
    return (
        one.started_at >= other.ended_at
        and one is not other
        and (one.model, one.thread, one.sampling) == (other.model, other.thread, other.sampling)
        and np.array_equal(later.prompt, turn.prompt)
    )
