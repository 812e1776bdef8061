"""The columns in which each trainer reads a record's images, with `--include images`.

A picture is a data URL of the bytes that the agent sent. In Parquet it is those bytes.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tokentape.model.jsonio import JsonObject
from tokentape.model.record import IMAGE_FIELDS, Record

Pictures = list[str | None]

ENTRY = {
    **dict.fromkeys(("sha256", "media_type", "url"), "string"),
    **dict.fromkeys(("start", "end", "message_index"), "int64"),
    **dict.fromkeys(("settings", "processor_kwargs", "background"), "json"),
}
_TINKER_TYPES = {"image/png": "png", "image/jpeg": "jpeg"}


@dataclass(frozen=True, slots=True)
class Carrier:
    values: Callable[[Record, Pictures], JsonObject]
    """Gives what a row has in `columns`, which are added to the format's or replace them."""
    columns: JsonObject
    carries: Callable[[Record], bool] = lambda _: True


def _entries(record: Record) -> list[JsonObject]:
    return list(map(IMAGE_FIELDS.dump, record.images))


def _records(record: Record, pictures: Pictures) -> JsonObject:
    pairs = zip(_entries(record), pictures, strict=True)
    return {"images": [entry | {"image": picture} for entry, picture in pairs]}


def _trl_sft(record: Record, pictures: Pictures) -> JsonObject:
    return {"images": pictures, "image_info": _entries(record)}


def _verl(record: Record, pictures: Pictures) -> JsonObject:
    """Other settings begin another record, so the first image's hold for all."""
    return {
        "images": _entries(record),
        "multi_modal_data": {"images": pictures} if pictures else None,
        "mm_processor_kwargs": (record.images[0].processor_kwargs or None) if pictures else None,
    }


def _slime(record: Record, pictures: Pictures) -> JsonObject:
    inputs = {"images": pictures} if pictures else None
    return {"images": _entries(record), "multimodal_inputs": inputs}


def _tinker(record: Record, pictures: Pictures) -> JsonObject:
    """An image takes the place of its tokens."""
    ids, chunks, done = record.token_ids[:-1], list[JsonObject](), 0
    for image, picture in zip(record.images, pictures, strict=True):
        assert picture and image.start is not None and image.end is not None
        if done < image.start:
            chunks.append({"type": "encoded_text", "tokens": ids[done : image.start]})
        chunk = {"type": "image", "data": picture.partition(",")[2]}
        kind = {"format": _TINKER_TYPES[str(image.media_type)]}
        chunks.append(chunk | kind | {"expected_tokens": image.end - image.start})
        done = image.end
    chunks.append({"type": "encoded_text", "tokens": ids[done:]})
    return {"images": _entries(record), "model_input": {"chunks": chunks}}


def _suits_tinker(record: Record) -> bool:
    """It takes two types, and expands an image to one run of its placeholder."""
    return all(
        image.media_type in _TINKER_TYPES
        and image.start is not None
        and len(set(record.token_ids[image.start : image.end].tolist())) == 1
        for image in record.images
    )


_CHUNK = {**dict.fromkeys(("type", "data", "format"), "string"), "tokens": ["int32"]}
_PICTURES = {"images": ["image"]}

RECORDS = Carrier(_records, {"images": [ENTRY | {"image": "image"}]})
TRL_SFT = Carrier(_trl_sft, _PICTURES | {"image_info": [ENTRY]})
VERL = Carrier(
    _verl, {"images": [ENTRY], "multi_modal_data": _PICTURES, "mm_processor_kwargs": "json"}
)
SLIME = Carrier(_slime, {"images": [ENTRY], "multimodal_inputs": _PICTURES})
TINKER = Carrier(
    _tinker,
    {"images": [ENTRY], "model_input": {"chunks": [_CHUNK | {"expected_tokens": "int64"}]}},
    _suits_tinker,
)
IN_THE_CALLS = Carrier(lambda *_: {}, {})
"""For a format whose rows hold requests."""
