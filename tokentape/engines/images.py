"""Images on the token route: which can be sent, and what the engine's processor adds for them.

An engine takes ids with one placeholder for each image, and reports them expanded. To go on from
such a prompt, the expansion has to be taken out again.
"""

import numpy as np

from tokentape.engines.preprocessing import IMAGE_PART
from tokentape.engines.sampling import IMAGE_SETTINGS
from tokentape.engines.token_calls import TokenCall, UnservableError
from tokentape.model.arrays import shared_prefix_length
from tokentape.model.exchange import IMAGES_NOTE, Exchange, TokenIds
from tokentape.model.images import MediaKind, kind_of, media_of
from tokentape.model.jsonio import JsonObject, as_object, fields_set

Ranges = list[list[int]]


def image_urls(token_call: type[TokenCall] | None, request: JsonObject) -> tuple[str, ...]:
    """Return the URLs of a Chat request's images, unread, or raise UnservableError."""
    images = [m for m in media_of(request.get("messages")) if m.kind is MediaKind.IMAGE]
    if not images:
        return ()
    if token_call is None or token_call.processor_fields is None:
        raise UnservableError("The token route takes no images for this upstream.")
    if not all(image.url for image in images):
        raise UnservableError("The token route takes an image only as an image_url with a url.")
    named = {*fields_set(request, *IMAGE_SETTINGS)}.difference(token_call.processor_fields)
    named |= {
        name for image in images for name in image.settings | image.payload if name != "detail"
    }
    if named:
        raise UnservableError(
            f"With images, the token route cannot honour {', '.join(sorted(named))}."
        )
    return tuple(str(image.url) for image in images)


def without_pixels(request: JsonObject) -> JsonObject:
    """Return a request that renders alike, and is cheap to copy and to hash."""

    def bare(message: JsonObject) -> JsonObject:
        if not isinstance(content := message.get("content"), list):
            return message
        parts = (
            IMAGE_PART if kind_of(as_object(part)) is MediaKind.IMAGE else part for part in content
        )
        return message | {"content": list(parts)}

    return request | {"messages": list(map(bare, request["messages"]))}


def added_ranges(sent: TokenIds, served: TokenIds) -> Ranges | None:
    """Return ranges of `served` without which it is `sent`, unless the engine changed an id."""
    ranges: Ranges = []
    done = at = 0
    while True:
        shared = shared_prefix_length(sent[done:], served[at:])
        done, at = done + shared, at + shared
        if done == len(sent):
            return ranges + [[at, len(served)]] * (at < len(served))
        if not len(later := np.flatnonzero(served[at:] == sent[done])):
            return None
        ranges.append([at, at := at + int(later[0])])


def added_in(exchange: Exchange) -> Ranges | None:
    """Return those of a call's prompt, if it went over the token route with images."""
    added: Ranges | None = as_object(exchange.notes.get(IMAGES_NOTE)).get("added")
    return added


def unexpanded(served: TokenIds, added: Ranges | None) -> TokenIds:
    if not added:
        return served
    return np.concatenate(np.split(served, np.ravel(added))[::2])
