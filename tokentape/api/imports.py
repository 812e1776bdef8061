"""Uploading trajectories that were captured elsewhere."""

import tempfile
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import Depends, Request

from tokentape.api.backend import Store
from tokentape.api.parameters import body_parts, only
from tokentape.api.responses import Json, api_router, invalid
from tokentape.capture_store.ingest.imports import Imported, check_trajectories, import_trajectories
from tokentape.formats.imports import read_trajectories
from tokentape.formats.textfiles import InputError, decoded

router = api_router()

_MAX_BODY_BYTES = 1 << 30
_OPENAPI_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/jsonl": {"schema": {"type": "string"}}},
    }
}


async def _spooled(request: Request) -> AsyncIterator[Any]:
    with tempfile.TemporaryFile() as file:
        too_large = "The body is larger than 1 GiB. Send it in parts."
        async for part in body_parts(request, _MAX_BODY_BYTES, too_large):
            file.write(part)
        file.seek(0)
        yield file


@router.post("/import", dependencies=[only()], response_model=Imported, openapi_extra=_OPENAPI_BODY)
def import_lines(store: Store, body: Annotated[Any, Depends(_spooled)]) -> Json:
    """Store lines of the format `exchanges` or `openai`. A call that is stored is skipped."""
    try:
        text = decoded(body)
        check_trajectories(read_trajectories(text, {}))
        return Json(asdict(import_trajectories(store.database, read_trajectories(text, {}))))
    except InputError as error:
        raise invalid(f"The body cannot be imported: {str(error).removesuffix('.')}.") from error
