"""Exchanges written as ids, in a toy template.

A user turn is `1 body`, an assistant turn `3 body 2`, and reasoning `7 text 8`.
"""

import itertools

import numpy as np

from tokentape.model.exchange import Exchange, Generation, Protocol, Status
from tokentape.model.jsonio import Document
from tokentape.model.names import new_id

A = ([1, 10, 3], [20, 21, 2])
B = ([1, 10, 3, 20, 21, 2, 1, 11, 3], [22, 2])

_clock = itertools.count(1_000_000, 10)


def draw(prompt, *outputs, request=None, reply=None, generation=None, **fields):
    """One exchange, later than all before it, with a choice for each output."""
    defaults = {"finish_reason": "stop", "message": {"role": "assistant"} | (reply or {})}
    generations = [
        Generation(
            **{
                "index": index,
                "prompt_token_ids": np.array(prompt, np.int32),
                "token_ids": np.array(output, np.int32),
                "logprobs": np.full(len(output), -0.5),
                "stop_tokens": int(output[-1] == 2),
            }
            | defaults
            | (generation or {})
        )
        for index, output in enumerate(outputs)
    ]
    started_at = next(_clock)
    values = {
        "id": new_id("ex"),
        "trajectory_id": "t",
        "protocol": Protocol.CHAT,
        "model": "policy",
        "status": Status.COMPLETE,
        "http_status": 200,
        "started_at": started_at,
        "ended_at": started_at + 5,
        "request_body": Document.of(request or {}),
        "response_body": Document.of({}),
        "generations": generations,
    }
    return Exchange(**values | fields)


def trained_ids(record):
    return record.token_ids[record.loss_mask == 1].tolist()
