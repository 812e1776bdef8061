"""Has Harbor validate an `atif` export, and prints each document as Harbor writes it.

Runs in the lab's `harbor` environment. Takes the export.
"""

import json
import sys
from pathlib import Path

from harbor.models.trajectories import Trajectory

for file in Path(sys.argv[1]).glob("*/*.jsonl"):
    for line in file.read_bytes().splitlines():
        print(json.dumps(Trajectory.model_validate_json(line).to_json_dict()))
