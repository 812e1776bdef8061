"""Our ids and content mask beside those of the `renderers` package."""

import functools
import hashlib
import json
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tests.support import ROOT
from tests.support.conversations import CONVERSATIONS
from tests.support.lab import FOLDER, lab
from tests.support.vocabularies import STOCK, chat_model, folder
from tokentape import TokenFlag
from tokentape.tokenization.composer import tokenize_messages
from tokentape.tokenization.templates.catalog import Tokenizers

# `renderers` follows the stock templates. It uses openai-harmony, and gives a call no content type.
ARGUMENTS = {
    "qwen3": STOCK,
    "qwen3.5": STOCK,
    "qwen3.6": STOCK,
    "gpt-oss": STOCK | {"recipient_first": True, "tool_content_type": None},
}


class Parity(NamedTuple):
    other_ids: list
    """The conversations whose ids differ."""
    tokens: int
    other_labels: list
    """Among the `tokens` of the others: each conversation, token and label of ours that differs."""

    @property
    def agreement(self):
        return 1 - len(self.other_labels) / self.tokens


@functools.cache
def theirs():
    """Their answer takes 15 s, so it is kept for as long as all that it depends on is the same."""
    folders = [(name, str(folder(name.replace("3.6", "3.5")))) for name in ARGUMENTS]
    script = Path(__file__).with_name("renderers_reference.py")
    given = json.dumps([folders, list(CONVERSATIONS.values())])
    files = [file for _, path in folders for file in sorted(Path(path).iterdir()) if file.is_file()]
    # gpt-oss has the date in its prompt.
    digest = hashlib.sha256(f"{time.strftime('%F')} {given}".encode())
    for file in (script, FOLDER / "pins" / "renderers.txt", *files):
        digest.update(file.read_bytes())
    kept = ROOT / "build" / "renderers" / f"{digest.hexdigest()}.json"
    with suppress(OSError, ValueError):
        return json.loads(kept.read_text())
    answer = subprocess.check_output([lab("renderers"), "-P", script], input=given, text=True)
    kept.parent.mkdir(parents=True, exist_ok=True)
    kept.write_text(answer)
    return json.loads(answer)


@functools.cache
def parity(family):
    model = chat_model(family)
    tokenizers = Tokenizers(model, chat_template_kwargs=ARGUMENTS[family])
    other_ids, tokens, other_labels = [], 0, []
    for (name, request), (ids, mask) in zip(CONVERSATIONS.items(), theirs()[family], strict=True):
        record = tokenize_messages(request, {}, tokenizers, model=None)
        # A record ends with its last reply's terminator, without the newline after that.
        if model.vocabulary.pieces(ids[-1:]) == [b"\n"]:
            ids, mask = ids[:-1], mask[:-1]
        if record.token_ids.tolist() != ids:
            other_ids.append(name)
            continue
        tokens += len(ids)
        ours = (record.flags & TokenFlag.CONTENT.value > 0).tolist()
        labelled = zip(model.vocabulary.pieces(ids), ours, mask, strict=True)
        other_labels += [(name, piece, one) for piece, one, other in labelled if one != other]
    return Parity(other_ids, tokens, other_labels)
