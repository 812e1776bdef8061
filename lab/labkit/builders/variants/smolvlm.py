"""Downloads a trained vision model that is small enough for a CPU. Argument: the output folder."""

import sys

from huggingface_hub import snapshot_download

if __name__ == "__main__":
    snapshot_download(
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        allow_patterns=["*.json", "*.txt", "model.safetensors"],
        local_dir=sys.argv[1],
    )
