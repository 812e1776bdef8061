"""The token route's state in the relay's process, which all upstreams share."""

from typing import Any

from cachetools import LRUCache

from tokentape.engines.token_calls import UnservableError
from tokentape.token_route.experts import RoutedTurns
from tokentape.token_route.plans import Plan, lexicon_of, make_plan
from tokentape.token_route.spelling import Pieces
from tokentape.tokenization.templates.process import RenderProcess

_VOCABULARIES_KEPT = 8


class TokenRoute:
    def __init__(self, process: RenderProcess, response_template: str | None) -> None:
        self.routed = RoutedTurns()
        self._process = process
        self._response_template = response_template
        self._pieces: LRUCache[str, Pieces] = LRUCache(_VOCABULARIES_KEPT)

    async def plan(
        self, body: bytes, engine: str, model: Any, base_model: str | None
    ) -> tuple[Plan, Pieces]:
        """Raise UnservableError, or AttributionError if there is no tokenizer."""
        job = (body, engine, self._response_template)
        plan = await self._process.run(make_plan, model, base_model, *job)
        if isinstance(plan, UnservableError):
            raise plan
        if plan.tokenizer not in self._pieces:
            lexicon = await self._process.run(lexicon_of, model, base_model)
            self._pieces[plan.tokenizer] = Pieces(lexicon)
        return plan, self._pieces[plan.tokenizer]
