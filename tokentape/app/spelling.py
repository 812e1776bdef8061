"""The text of tokens, for the viewer and for `tokentape show`."""

from tokentape.app.settings.worker import BuildSettings
from tokentape.tokenization.failures import AttributionError


def token_bytes(
    settings: BuildSettings, model: str | None, base_model: str | None, ids: list[int]
) -> list[bytes] | None:
    """Use the tokenizer that built the records. A server runs this in its worker."""
    from tokentape.app.building import make_tokenizers  # Too heavy for the server to import.

    try:
        return make_tokenizers(settings).find(model, base_model).vocabulary.pieces(ids)
    except AttributionError:
        return None
