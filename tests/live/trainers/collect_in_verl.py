"""Collect a rollout as a verl agent loop would. It takes the server's URL and the question."""

import asyncio
import json
import sys

import aiohttp
import transformers
from verl.experimental.agent_loop.agent_loop import AgentLoopOutput

import tokentape


async def run_agent(base_url, question):
    messages = []
    async with aiohttp.ClientSession() as session:
        for text in (question, "Thanks."):
            messages.append({"role": "user", "content": text})
            request = {"model": "tiny-qwen3", "messages": messages}
            async with session.post(f"{base_url}/chat/completions", json=request) as response:
                messages.append((await response.json())["choices"][0]["message"])


async def collect(url, question):
    async with tokentape.AsyncClient(url) as client:
        rollout = await client.rollout("in-verl", group="task")
        await run_agent(rollout.base_url, question)
        await rollout.finish(reward=1)
        return await client.group("task")


group = asyncio.run(collect(*sys.argv[1:]))
outputs = [AgentLoopOutput(**row) for row in group.to_rows("verl")]
found = {
    "package": tokentape.__file__,
    "transformers": transformers.__version__,
    "records": [record.to_json() for record in group.tokenize(multi_history=True)],
    "tokens": [output.prompt_ids + output.response_ids for output in outputs],
    "rewards": [output.reward_score for output in outputs],
}
print("\n" + json.dumps(found))
