"""Has ART validate and tokenize an `art` export.

Runs in the lab's `art` environment. Takes the export and a tokenizer.
"""

import json
import sys
from pathlib import Path

import art
from art.trajectories import TokenFlag

found = []
for file in Path(sys.argv[1]).glob("*/*.jsonl"):
    for line in file.read_bytes().splitlines():
        tokenized = art.Trajectory.model_validate_json(line).tokenize(base_model=sys.argv[2])
        sampled = [n for n, flags in enumerate(tokenized.flags) if flags & TokenFlag.SAMPLED]
        # What ART may add after the last sampled token is its own rendering.
        tokens = tokenized.tokens[: sampled[-1] + 1]
        found.append({"tokens": tokens, "trained": [tokens[n] for n in sampled]})
print("\n" + json.dumps(found))
