"""Score token sequences with transformers, as a trainer would. Runs in the lab's vLLM environment.

Takes a model folder, reads a JSON list of id lists, and prints each token's logprob.
"""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

POSITIONS_AT_ONCE = 256


def score(model: PreTrainedModel, ids: list[int]) -> list[float | None]:
    """Return the logprobs of one sequence. Nothing predicts its first token."""
    tokens = torch.tensor(ids)
    hidden = model.base_model(tokens[None]).last_hidden_state[0, :-1]
    scores: list[float | None] = [None]
    # In pieces, since the logits of a long sequence would not fit in memory.
    pieces = zip(hidden.split(POSITIONS_AT_ONCE), tokens[1:].split(POSITIONS_AT_ONCE), strict=True)
    for states, targets in pieces:
        logprobs = model.get_output_embeddings()(states).log_softmax(-1)
        scores += logprobs.gather(1, targets[:, None])[:, 0].tolist()
    return scores


if __name__ == "__main__":
    loaded = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32).eval()
    with torch.no_grad():
        json.dump([score(loaded, ids) for ids in json.load(sys.stdin)], sys.stdout)
