import pytest

from tests.support import vocabularies
from tests.support.conversations import CONVERSATIONS
from tokentape.tokenization.failures import AttributionError
from tokentape.tokenization.templates.encoder import Encoder


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("family", vocabularies.FAMILIES)
def test_a_prompt_made_from_kept_turns_is_the_one_that_attribution_proves(family, engine):
    model, kept, compared = vocabularies.chat_model(family), {}, 0
    for request in CONVERSATIONS.values():
        renderer = model.renderer(engine, with_tools=bool(request.get("tools")))
        try:
            marked = renderer.render(request, check=False)
        except AttributionError:
            continue
        bare = renderer.render(request, check=False, labels=False)

        ids = Encoder(bare, model.vocabulary, {}).whole(kept)

        at_once = Encoder(marked, model.vocabulary, {}).peek(len(marked.text)).ids
        assert ids.tolist() == at_once.tolist()
        compared += 1
    assert compared > len(CONVERSATIONS) / 2
