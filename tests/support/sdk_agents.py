"""An agent for each protocol, on the official SDKs. `ask` gives a reply and its calls' results."""

import json

import anthropic
import openai

from tests.support.lab import WEATHER
from tests.support.toy import user

MODEL = "tiny-qwen3"
FUNCTION = WEATHER["function"]


class Chat:
    """Drops all reasoning and respells arguments, as LangChain does."""

    def ask(self, url, history, stream):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="chat").chat.completions
        request = {"model": MODEL, "messages": history, "tools": [WEATHER], "max_tokens": 200}
        if stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in client.create(**request, stream=True):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot.choices[0].message
        else:
            reply = client.create(**request).choices[0].message
        calls = [self._respelled(call) for call in reply.tool_calls or []]
        message = {"role": "assistant", "content": reply.content}
        results = [{"role": "tool", "tool_call_id": c["id"], "content": "21 C"} for c in calls]
        return [message | ({"tool_calls": calls} if calls else {})], results

    def _respelled(self, call):
        arguments = json.dumps(json.loads(call.function.arguments), indent=1)
        function = {"name": call.function.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}


class Messages:
    def ask(self, url, history, stream):
        client = anthropic.Anthropic(base_url=url, api_key="messages").messages
        tools = [{"name": FUNCTION["name"], "input_schema": FUNCTION["parameters"]}]
        request = {"model": MODEL, "messages": history, "tools": tools, "max_tokens": 2000}
        request["thinking"] = {"type": "enabled", "budget_tokens": 1024}
        if stream:
            with client.stream(**request) as events:
                reply = events.get_final_message()
        else:
            reply = client.create(**request)
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": "21 C"}
            for block in reply.content
            if block.type == "tool_use"
        ]
        return [{"role": "assistant", "content": reply.content}], results and [user(results)]


class Responses:
    def ask(self, url, history, stream):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="k").responses
        request = {"model": MODEL, "input": history, "tools": [{"type": "function"} | FUNCTION]}
        reply = client.create(**request, stream=stream)
        output = (list(reply)[-1].response if stream else reply).output
        results = [
            {"type": "function_call_output", "call_id": item.call_id, "output": "21 C"}
            for item in output
            if item.type == "function_call"
        ]
        return [item.model_dump(exclude_none=True) for item in output], results
