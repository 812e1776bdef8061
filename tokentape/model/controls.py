"""What a trainer or an administrator sets for all replicas while they run."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

PAUSED = "paused"
WEIGHT_VERSION = "weight_version"
PINS = "pins"
UPSTREAMS = "upstreams"

_Penalty = Annotated[float, Field(ge=-2, le=2)]


def pins_of(trajectory_id: str) -> str:
    return f"{PINS}/{trajectory_id}"


class Pins(BaseModel):
    """Settings that replace the agent's own."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    model: Annotated[str, Field(min_length=1, max_length=256)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    max_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = Field(
        default=None, description="A cap: an agent that asks for less gets less."
    )
