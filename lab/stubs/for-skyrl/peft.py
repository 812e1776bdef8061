"""SkyRL's JAX back end uses PEFT only to write an adapter's settings, which it never reads."""

import json
from pathlib import Path


class LoraConfig(dict[str, object]):
    """The settings as they are given."""

    def save_pretrained(self, folder: Path) -> None:
        (Path(folder) / "adapter_config.json").write_text(json.dumps(self))
