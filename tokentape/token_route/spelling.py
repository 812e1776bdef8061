"""From sampled ids to text, as they arrive."""

import codecs
import re
from itertools import product

from tokentape.engines.token_calls import Output
from tokentape.model.jsonio import JsonObject
from tokentape.token_route.plans import Lexicon, Plan
from tokentape.tokenization.templates.response_parser import ResponseTemplate
from tokentape.tokenization.templates.turns import TAG

# Engines differ in which tags they show, and in how they treat spaces and broken characters.
_NOT_COMPARED = re.compile(rf"{TAG}|[<\[][^<>\s]*$|[\s\ufffd]")
_COMPARED_TOKENS, _COMPARED_CHARACTERS = 64, 32


class Pieces(dict[int, bytes]):
    """Each token's bytes. A model may have more tokens than its tokenizer, and those have none."""

    def __init__(self, lexicon: Lexicon) -> None:
        super().__init__(enumerate(lexicon.pieces))
        self._special = {token: self[token].decode() for token in lexicon.special_ids}
        self._hidden: dict[ResponseTemplate, frozenset[int]] = {}

    def __missing__(self, _: int) -> bytes:
        return b""

    def text(self, token: int) -> str:
        return self[token].decode(errors="replace")

    def hidden_under(self, template: ResponseTemplate) -> frozenset[int]:
        """Special tokens are no text, but the parser must see those that it looks for."""
        if template not in self._hidden:
            unused = (n for n, text in self._special.items() if not template.mentions(text))
            self._hidden[template] = frozenset(unused)
        return self._hidden[template]

    def agrees_with(self, output: Output) -> bool:
        """Whether the engine spells the start of a reply as we do."""
        ids = output.ids[:_COMPARED_TOKENS]
        theirs = _NOT_COMPARED.sub("", output.text)[:_COMPARED_CHARACTERS]
        # SGLang spells an id that the tokenizer lacks as id 0.
        clamped = [token if token in self else 0 for token in ids]
        for read, hidden in product((ids, clamped), (self._special, ())):
            shown = (token for token in read if token not in hidden)
            spelled = b"".join(map(self.__getitem__, shown)).decode(errors="replace")
            ours = _NOT_COMPARED.sub("", spelled)[:_COMPARED_CHARACTERS]
            if ours.startswith(theirs) or theirs.startswith(ours):
                return True
        return False


class Speller:
    """Holds back what may yet turn out to be the end of the turn, or the start of a stop string."""

    def __init__(self, plan: Plan, pieces: Pieces, template: ResponseTemplate) -> None:
        request: JsonObject = plan.request
        self.count = 0
        """How many ids are spelled."""
        self._pieces = pieces
        shows_all = request.get("skip_special_tokens") is False
        self._hidden = frozenset() if shows_all else pieces.hidden_under(template)
        self._ends = frozenset([*plan.end_ids, *(request.get("stop_token_ids") or ())])
        self._unusual = self._hidden | self._ends
        self._keeps_stop = request.get("include_stop_str_in_output") or request.get("no_stop_trim")
        self._held_back = max(map(len, request.get("stop") or ()), default=1) - 1
        self._held = ""
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def more(self, ids: list[int]) -> str:
        """Take all of a reply's ids so far, and return the text that is new and certain."""
        if len(ids) == self.count + 1 and ids[-1] not in self._unusual:
            self.count += 1
            text = self._decode(self._pieces[ids[-1]])
        else:
            text = self._spell(ids, len(ids) - (ids[-1] in self._ends))
        if not self._held_back:
            return text
        text = self._held + text
        text, self._held = text[: -self._held_back], text[-self._held_back :]
        return text

    def rest(self, output: Output) -> tuple[str, str]:
        """Return the last text of a finished reply, and that of the token that ended its turn."""
        ids, stop = output.ids, output.stop
        is_by_token = output.finish_reason == "stop" and not isinstance(stop, str) and bool(ids)
        is_ended = is_by_token and (ids[-1] in self._ends or ids[-1] == stop)
        text = self._held + self._spell(ids, len(ids) - is_ended) + self._decode(b"", True)
        if isinstance(stop, str) and ids:
            # Under min_tokens it may have occurred before. This one ends in the last token.
            earliest = max(len(text) - len(self._pieces[ids[-1]]) - len(stop) + 1, 0)
            found = text.find(stop, earliest) if stop in text[earliest:] else text.find(stop)
            if found >= 0:
                text = text[: found + (len(stop) if self._keeps_stop else 0)]
        return text, self._pieces.text(ids[-1]) if is_ended else ""

    def _spell(self, ids: list[int], end: int) -> str:
        start, pieces, hidden = self.count, self._pieces, self._hidden
        self.count = max(start, end)
        return self._decode(b"".join([pieces[n] for n in ids[start:end] if n not in hidden]))
