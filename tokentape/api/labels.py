"""The body of a PATCH."""

from typing import Annotated, Any

from fastapi import Depends, Request
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, FiniteFloat, ValidationError

from tokentape.api.bodies import read_body
from tokentape.api.responses import invalid
from tokentape.capture_store.trajectories import MAX_LABEL_BYTES
from tokentape.model import jsonio
from tokentape.model.names import MAX_NAME_LENGTH, check_name

# Escapes and indentation make a body larger than what it stores.
_MAX_BODY_BYTES = 8 * MAX_LABEL_BYTES

_Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]


class Labels(BaseModel):
    """What is left out stays as it is, and null removes. Metrics and metadata merge by key."""

    model_config = ConfigDict(extra="forbid", strict=True)

    reward: FiniteFloat | None = None
    run: Annotated[_Name, AfterValidator(lambda name: check_name("run", name))] | None = None
    group: Annotated[_Name, AfterValidator(lambda name: check_name("group", name))] | None = None
    metrics: dict[str, bool | int | float | None] | None = None
    metadata: dict[str, Any] | None = None
    finished: bool = False


async def _read(request: Request) -> dict[str, Any]:
    try:
        given = jsonio.loads_exact(await read_body(request, _MAX_BODY_BYTES))
    except ValueError as error:
        raise invalid(f"The body is not valid JSON: {error}.") from error
    if not isinstance(given, dict):
        raise invalid('The body must be a JSON object, such as {"reward": 1}.')
    try:
        labels = Labels.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"][:2])) or "body"
        is_metric = place.startswith("metrics.")
        cause = "a metric is a number, a boolean or null" if is_metric else problem["msg"]
        raise invalid(f"{place}: {cause.removeprefix('Value error, ')}") from error
    return {name: getattr(labels, name) for name in labels.model_fields_set}


Changes = Annotated[dict[str, Any], Depends(_read)]
OPENAPI_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/json": {"schema": Labels.model_json_schema()}},
    }
}
