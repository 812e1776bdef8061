"""Where a record's images lie, and which calls are one history."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest

from tests.images.seeing import (
    PAD,
    SAID,
    WIDE,
    A,
    B,
    C,
    build,
    call,
    ids_for,
    ids_of,
    rollout,
    shows,
)
from tests.support.draws import draw
from tests.support.pictures import image_part
from tests.support.toy import tool_call
from tests.support.vocabularies import chat_model, tokenizer
from tokentape import Record, TokenFlag, first_occurrence_masks
from tokentape.tokenization.records import build_records
from tokentape.tokenization.templates.placeholders import Placeholders
from tokentape.tokenization.templates.renderer import Rendering


def spelled(record, span):
    return tokenizer("qwen3.5").decode(record.token_ids[span.start : span.end])


def test_each_image_has_its_range_and_the_text_around_it_is_attributed():
    calls = rollout(shows("Here", A, "and"), shows(WIDE, B), shows(C))

    (record,) = build(*calls)

    assert record.content_attribution_complete
    assert [(i.sha256, i.media_type, i.message_index) for i in record.images] == [
        (hashlib.sha256(picture).hexdigest(), "image/png", message)
        for picture, message in ((A, 0), (WIDE, 2), (B, 2), (C, 4))
    ]
    assert [spelled(record, image) for image in record.images] == [PAD * n for n in (4, 7, 4, 4)]
    spans = [span for span in record.spans if span.kind == "image"]
    assert [(s.start, s.end, s.message_index, s.exchange_id) for s in spans] == [
        (i.start, i.end, i.message_index, calls[i.message_index // 2].id) for i in record.images
    ]
    assert [spelled(record, s) for s in record.spans if s.kind == "user"] == ["Here", "and"]
    assert {flag for s in spans for flag in record.flags[s.start : s.end]} == {TokenFlag.EXACT}


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_image_in_a_tool_result_has_its_range(engine):
    asks = SAID | {"tool_calls": [tool_call("call00001", {})]}
    result = shows("Shot", A) | {"role": "tool", "tool_call_id": "call00001"}
    exchange = call(shows("Go"), asks, result)
    exchange.engine = engine

    (record,) = build(exchange)

    assert [(spelled(record, i), i.message_index) for i in record.images] == [(PAD * 4, 2)]
    assert [spelled(record, s) for s in record.spans if s.kind == "tool_result"] == ["Shot"]


def test_a_rollout_that_splits_on_every_turn_has_the_ranges_in_every_record():
    calls = rollout(shows(A), shows(WIDE), shows(B))
    for exchange in calls:
        exchange.generations[0].token_ids = np.array(ids_of("Hm\n</think>\n\nSeen.<|im_end|>"))

    records = build(*calls)

    sizes = [[spelled(record, i).count(PAD) for i in record.images] for record in records]
    assert sizes == [[4], [4, 7], [4, 7, 4]]


def test_without_a_tokenizer_an_image_is_listed_without_a_range():
    (record,) = build_records([call(shows(A))])

    assert [(i.sha256, i.start) for i in record.images] == [(hashlib.sha256(A).hexdigest(), None)]


def test_a_placeholder_that_a_message_spells_leaves_the_ranges_unproved():
    (record,) = build(call(shows(A, f"See {PAD}")))

    assert (record.attribution_failure, record.images[0].start) == ("images_unproved", None)
    assert record.spans == []


def test_text_that_was_served_inside_an_image_is_not_taken_for_a_part_of_it():
    prompt, output = ids_for([shows(A)])
    prompt.insert(prompt.index(ids_of(PAD)[0]) + 2, ids_of("secret")[0])

    (record,) = build(draw(prompt, output, request={"messages": [shows(A)]}, reply=SAID))

    assert (record.attribution_failure, record.images[0].start) == ("prompt_mismatch", None)


EDGE, TILE = "<|object_ref_start|>", "<|box_start|>"
TILED = f"{EDGE}{TILE}{PAD * 2}\n{EDGE}{TILE}{PAD * 2}{EDGE}"
SINGLE = f"{EDGE}{PAD * 3}{EDGE}"


@pytest.mark.parametrize(
    ("rendered", "expansions"),
    [
        ("a{}\nb", [TILED]),
        ("{}{}{}<|im_end|>", [TILED, SINGLE, TILED]),
        ("{}\n{}{}b", [SINGLE, TILED, SINGLE]),
        ("{}\n{}", [PAD * 2, PAD * 3]),
        ("{}{}", None),
    ],
)
def test_tiles_and_neighbours_are_told_apart_or_left_unproved(rendered, expansions):
    text = rendered.replace("{}", PAD)
    served = np.array(ids_of(rendered.format(*expansions or [PAD * 2, PAD * 3])))
    rendering = Rendering(text, [], [], frozenset(), False, (PAD,))

    placeholders = Placeholders(rendering, chat_model("qwen3.5").vocabulary, served)
    ranges = placeholders.ranges(np.array(ids_of(text)), served)

    decode = tokenizer("qwen3.5").decode
    assert (ranges and [decode(served[start:end]) for start, end in ranges]) == expansions


@pytest.mark.parametrize("make", [build, lambda *calls: build_records(calls)])
def test_equal_ids_under_another_image_are_another_history(make):
    first, _ = rollout(shows("Go", A), shows("On"))
    _, second = rollout(shows("Go", B), shows("On"))

    one, other = make(first, second)

    assert other.token_ids[: len(one.token_ids)].tolist() == one.token_ids.tolist()
    assert [len(record.generations) for record in (one, other)] == [1, 1]
    assert other.split_reason.kind == "images_changed"
    assert other.split_reason.token == (other.images[0].start or 0)


def test_other_processor_settings_are_another_history():
    first, second = rollout(shows(A), shows("On"))
    second.sampling = {"mm_processor_kwargs": {"do_normalize": False}, "temperature": 1}

    one, other = build(first, second)

    assert other.split_reason.kind == "images_changed"
    assert other.images[0].settings == {"mm_processor_kwargs": {"do_normalize": False}}
    assert [r.images[0].processor_kwargs for r in (one, other)] == [{}, {"do_normalize": False}]


def test_a_cache_mark_that_moves_on_changes_no_image():
    marked = image_part(A) | {"cache_control": {"type": "ephemeral"}}

    (record,) = build(call(shows(marked)), call(shows(A), SAID, shows("On")))

    assert len(record.generations) == 2


def test_the_same_prompt_with_a_new_screenshot_is_no_retry():
    records = build(call(shows("Act", A)), call(shows("Act", B)), call(shows("Act", B)))

    assert [record.purpose for record in records] == [None, "replaced_retry", None]
    assert [record.split_reason.kind for record in records[1:]] == ["images_changed", "retry"]
    masks = first_occurrence_masks(map(Record._of, records))
    assert [bool(mask.any()) for mask in masks] == [True, True, False]


def test_images_of_which_records_keep_no_name_are_not_taken_for_one():
    records = [Record._of(*build(call(shows("Act", picture)))) for picture in (A, B)]
    for record in records:
        record.images[0] = replace(record.images[0], sha256=None)

    assert [bool(mask.any()) for mask in first_occurrence_masks(records)] == [True, True]


def test_an_image_whose_range_is_unproved_is_still_the_same_image():
    proved, unproved = (Record._of(*build(call(shows("Act", A)))) for _ in range(2))
    unproved.images[0] = replace(unproved.images[0], start=None, end=None)

    masks = first_occurrence_masks([proved, unproved])

    assert [bool(mask.any()) for mask in masks] == [True, False]


@pytest.mark.parametrize(
    "kept",
    [
        [shows("Go", "[old screenshot]"), SAID, shows(B)],
        [shows("Go"), SAID, shows(B)],
        [shows(B)],
    ],
)
def test_an_agent_that_drops_old_screenshots_is_told_so(kept):
    calls = [*rollout(shows("Go", A), shows(B)), call(*kept, SAID, shows(C))]

    _, later = build(*calls)

    assert later.split_reason.kind == "images_dropped"
    assert "screenshots" in later.split_reason.advice
