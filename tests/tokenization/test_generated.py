"""Generated agents that append, retry, edit, branch and delegate, under many templates."""

import pytest

from tests.support.generated import Agent, Engine, judge_agents, survey, wrong_labels, wrong_losses
from tests.support.vocabularies import template, vllm_templates
from tokentape import TokenFlag
from tokentape.tokenization.records import build_records
from tokentape.tokenization.templates.catalog import Tokenizers

OF_TRL = ["qwen3", "qwen3_6", "gemma4", "gemma4_v2", "glm4moe", "llama3_1", "mistral_large_4"]
OF_VLLM = ["apertus", "deepseekv31", "gemma4", "granite_20b_fc", "hermes", "mistral", "toolace"]
OF_VLLM += ["llama4_json"]


@pytest.mark.parametrize(
    ("name", "of_vllm"), [(n, False) for n in OF_TRL] + [(n, True) for n in OF_VLLM]
)
def test_labels_and_losses_are_right(name, of_vllm):
    paths = (path for path in vllm_templates() if path.stem == f"tool_chat_template_{name}")

    verdict = judge_agents(next(paths).read_text() if of_vllm else template(name), seeds=[1, 2])

    assert (verdict.wrong, verdict.refused) == ([], [])
    assert len(verdict.proved) >= 8


@pytest.mark.parametrize("name", ["gemma4", "diffusion_gemma"])
def test_a_reply_may_follow_text_that_was_moved_behind_the_results(name):
    verdict = judge_agents(template(name), seeds=[3, 7])

    assert (verdict.wrong, verdict.refused) == ([], [])


def test_the_judge_notices_one_wrong_token_anywhere():
    engine = Engine(template("qwen3"), preserves=True)
    Agent(engine, 1, with_tools=True).run(4)
    records = build_records(engine.calls, Tokenizers(engine.model))
    record = max(records, key=lambda record: len(record.spans))

    for span in record.spans:
        record.flags[span.start] ^= TokenFlag.CONTENT.value
        assert list(wrong_labels(engine, record))
        record.flags[span.start] ^= TokenFlag.CONTENT.value
    assert not wrong_losses(engine.calls, records)
    assert wrong_losses(engine.calls, [*records, record])
    assert wrong_losses(engine.calls, records[1:])


@pytest.mark.parametrize("tag", ["<#bot#>", "<#user#>"])
def test_the_judge_notices_a_header_at_either_end_of_a_turn(tag):
    (path,) = (path for path in vllm_templates() if path.stem == "template_inkbot")
    engine = Engine(path.read_text(), preserves=False)
    agent = Agent(engine, 1, with_tools=False)
    agent.ask([*agent.ask(agent.opening()), {"role": "user", "content": agent.body("U")}])
    (record,) = build_records(engine.calls[1:], Tokenizers(engine.model))
    assert not list(wrong_labels(engine, record))

    ids, (turn, _) = record.token_ids.tolist(), (s for s in record.spans if s.kind == "text")
    at = ids.index(engine.tokenizer.token_to_id(tag), turn.start - 2)
    record.flags[at] |= TokenFlag.ASSISTANT.value

    assert list(wrong_labels(engine, record)) == [f"{tag!r} is in a turn"]


@pytest.mark.long
def test_no_published_template_is_mislabelled_and_nearly_all_with_tools_are_attributed():
    found = survey()

    assert {name: v.wrong for name, (v, _) in found.items() if v.wrong} == {}
    assert [name for name, (v, _) in found.items() if not v.proved + v.refused] == []
    attributed = [not verdict.refused for verdict, has_tools in found.values() if has_tools]
    assert len(attributed) >= 90
    assert sum(attributed) >= 0.95 * len(attributed)
