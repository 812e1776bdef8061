"""The data set card: a README.md for people, from whose header `datasets` takes the splits."""

import json
from textwrap import indent

from tokentape.model.jsonio import JsonObject

CARD = "README.md"

_SENSITIVE = {
    "keep": "It was not searched for credentials or personal data, and may hold both.",
    "redact": "Credentials, e-mail addresses, phone and card numbers that were found have been "
    "replaced by placeholders.",
    "leave-out": "Conversations in which a credential, an e-mail address, a phone or a card number "
    "was found have been left out.",
}
_BEST_EFFORT = (
    " Detection is best effort. Names, postal addresses and images are not looked at, so review "
    "the rows before you share them."
)
_FACTS = ("models", "tokenizers", "filters", "finds", "left_out", "withdrawn")


def card_of(manifest: JsonObject) -> str:
    """It says no more than the manifest. Users' text stands only as JSON in a code block."""
    files: dict[str, list[JsonObject]] = {}
    for shard in manifest["shards"]:
        files.setdefault(shard.get("split", "train"), []).append(shard)
    splits = [{"split": name, "path": [f["name"] for f in own]} for name, own in files.items()]
    configs = [{"config_name": "default", "data_files": splits}] if splits else []
    sizes = [f"| {name} | {sum(f['rows'] for f in own):,} |" for name, own in files.items()]
    facts = {name: manifest[name] for name in _FACTS if manifest[name]}
    steps = {
        "dedupe": "Repeats of a conversation are left out.",
        "eval_fraction": "No group and no prompt is in both splits.",
        "retokenize": "The tokens were rendered for another model than wrote the replies.",
        "cursor": "It holds what was new or changed since the run before. `trajectories.ndjson` "
        "says which earlier rows it replaces.",
    }
    lines = [
        "---",
        "tags: [tokentape]",
        f"configs: {json.dumps(configs)}",
        "---",
        f"# Agent traffic in the format `{manifest['format']}`",
        "",
        f"Tokentape {manifest['tokentape_version']} exported this at {manifest['created_at']}.",
        *(sentence for name, sentence in steps.items() if manifest[name]),
        "",
        _SENSITIVE[manifest["sensitive"]] + _BEST_EFFORT * (manifest["sensitive"] != "keep"),
        "",
        "| Split | Rows |",
        "|---|---|",
        *sizes,
        "",
        "`manifest.json` has the settings and the checksums, and among its counts these:",
        "",
        indent(json.dumps(facts, indent=2), "    "),
    ]
    return "\n".join(lines) + "\n"
