"""A field that an engine adds fails here, until someone has said what it does to a row."""

import ast

import pytest

from tests.support.lab import HOME, engine_url
from tokentape.engines import sampling
from tokentape.model.messages import PROMPT_FIELDS

pytestmark = pytest.mark.live

SOURCES = {
    "vllm": "vllm/entrypoints/openai/*completion/protocol.py",
    "sglang": "sglang/srt/entrypoints/openai/protocol.py",
}
IN_THE_IDS = """messages prompt suffix input_ids echo add_special_tokens truncate_prompt_tokens
    truncation_side task kv_transfer_params ec_transfer_params"""
ONLY_THE_RESPONSE = """stream stream_options stream_interval logprobs top_logprobs prompt_logprobs
    logprob_token_ids include_reasoning separate_reasoning stream_reasoning parallel_tool_calls
    include_stop_str_in_output no_stop_trim skip_special_tokens spaces_between_special_tokens
    routed_experts_prompt_start routed_experts_start_len"""
ONLY_THE_SERVING = "user priority request_id rid session_id cache_salt extra_key custom_labels"
# The first counts only in a beam search, and SGLang does not pass the second on.
WITHOUT_EFFECT = "length_penalty best_of"


def test_every_request_field_is_accounted_for(engine):
    engine_url(engine)
    paths = (HOME / "venvs" / engine).glob(f"lib/*/site-packages/{SOURCES[engine]}")
    fields = {
        line.target.id
        for path in paths
        for model in ast.parse(path.read_text()).body
        if getattr(model, "name", "") in ("ChatCompletionRequest", "CompletionRequest")
        for line in model.body
        if isinstance(line, ast.AnnAssign) and not line.target.id.startswith(("_", "return_"))
    }
    recorded = {"model", *sampling.SETTINGS, *sampling.PROGRAMS, *sampling.GRAMMARS}
    kept_out = {*sampling.SEARCHES, *sampling.HIDDEN_INPUTS}
    harmless = f"{IN_THE_IDS} {ONLY_THE_RESPONSE} {ONLY_THE_SERVING} {WITHOUT_EFFECT}".split()

    assert "temperature" in fields
    assert fields - recorded - kept_out - {*PROMPT_FIELDS, *harmless} == set()
