"""ART gathers the groups, and tokenizes them as it does for a training step."""

import asyncio
import sys
from unittest import mock

import art
from scripted import GIVEN, MAX_TOKENS, SIZE, TEMPERATURE, async_agent, prompt, report, row
from transformers import AutoTokenizer

from tokentape.trainers.art import rollout_function

tokenizer = AutoTokenizer.from_pretrained(GIVEN.model)
# This environment has no PyTorch, which that module needs only for images.
with mock.patch.dict(sys.modules, torch=mock.MagicMock()):
    from art.preprocessing.tokenize import tokenize_trajectory_groups

model = art.Model(name="tiny-qwen3", project="test", inference_base_url=f"{GIVEN.engine}/v1")
sampling = {"temperature": TEMPERATURE, "max_tokens": MAX_TOKENS}
roll_out = rollout_function(async_agent, group_size=SIZE, sampling=sampling, url=GIVEN.url)
scenarios = [{"prompt": prompt(name), "name": name} for name in GIVEN.plans]
groups = asyncio.run(art.gather_trajectory_groups(roll_out(model, s) for s in scenarios))
results = tokenize_trajectory_groups(tokenizer, groups, False, True)
report(
    rows=[row(r.token_ids, r.assistant_mask, r.logprobs, r.advantage) for r in results],
    exceptions=[len(group.exceptions) for group in groups],
)
