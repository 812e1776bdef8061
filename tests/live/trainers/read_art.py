"""Has ART validate and tokenize an `art` export. Runs in the lab's `art` environment."""

import json
import sys
from pathlib import Path

import art
from art.trajectories import TokenFlag

found = []
for file in Path(sys.argv[1]).glob("*/*.jsonl"):
    for line in file.read_bytes().splitlines():
        tokenized = art.Trajectory.model_validate_json(line).tokenize()
        pairs = zip(tokenized.tokens, tokenized.flags, strict=True)
        trained = [token for token, flags in pairs if flags & TokenFlag.SAMPLED]
        found.append({"tokens": tokenized.tokens, "trained": trained})
print("\n" + json.dumps(found))
