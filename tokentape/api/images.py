"""The route that serves a stored image."""

from typing import Annotated

from fastapi import Path, Response

from tokentape.api.parameters import Store
from tokentape.api.responses import api_router, not_found
from tokentape.capture_store.images import find_images
from tokentape.model.images import UNKNOWN_TYPE, media_type_of

# An agent chose these bytes, and they are served beside the viewer. So they must never run.
_INERT = {
    "content-security-policy": "default-src 'none'; sandbox",
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "private, max-age=300",
}
_BYTES = {"schema": {"type": "string", "format": "binary"}}

router = api_router()


@router.get(
    "/images/{sha256}",
    response_class=Response,
    responses={200: {"content": dict.fromkeys(("image/*", UNKNOWN_TYPE), _BYTES)}},
)
def get_image(store: Store, sha256: Annotated[str, Path(pattern="^[0-9a-fA-F]{64}$")]) -> Response:
    """Get the bytes of an image that an agent sent."""
    with store.database.reading() as connection:
        found = find_images(connection, [key := bytes.fromhex(sha256)])
    if key not in found:
        raise not_found("image", sha256)
    return Response(found[key], media_type=media_type_of(found[key]), headers=_INERT)
