"""Score token sequences with transformers, as a trainer would. Runs in the lab's vLLM environment.

Takes a model folder, reads a JSON list of id lists, and prints each token's logprob. Given a second
folder and a count, it reads that many tokens under the first weights, and goes on from their cache
under the second, as an engine does that is updated in place.
"""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, DynamicCache, PreTrainedModel

POSITIONS_AT_ONCE = 256


def score(
    model: PreTrainedModel, ids: list[int], cache: DynamicCache | None = None
) -> list[float | None]:
    """Return the logprobs of one sequence. Nothing predicts its first token."""
    tokens = torch.tensor(ids)
    hidden = model.base_model(tokens[None], past_key_values=cache).last_hidden_state[0, :-1]
    scores: list[float | None] = [None]
    # In pieces, since the logits of a long sequence would not fit in memory.
    pieces = zip(hidden.split(POSITIONS_AT_ONCE), tokens[1:].split(POSITIONS_AT_ONCE), strict=True)
    for states, targets in pieces:
        logprobs = model.get_output_embeddings()(states).log_softmax(-1)
        scores += logprobs.gather(1, targets[:, None])[:, 0].tolist()
    return scores


def score_across_update(
    old: PreTrainedModel, new: PreTrainedModel, ids: list[int], cached: int
) -> list[float | None]:
    """Return the logprobs of one sequence, of whose tokens `old` has read the first `cached`."""
    cache = DynamicCache()
    old.base_model(torch.tensor([ids[:cached]]), past_key_values=cache, use_cache=True)
    return score(old, ids[: cached + 1]) + score(new, ids[cached:], cache)[1:]


if __name__ == "__main__":
    first, *second = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        for folder in sys.argv[1:3]
    )
    with torch.no_grad():
        found = [
            score_across_update(first, *second, ids, int(sys.argv[3]))
            if second
            else score(first, ids)
            for ids in json.load(sys.stdin)
        ]
    json.dump(found, sys.stdout)
