"""Prints the prompt ids that vLLM's own encoders give. It runs in the lab's vLLM environment."""

import json
import sys

from transformers import AutoTokenizer
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.parser import harmony_utils as harmony
from vllm.tokenizers.deepseek_v4 import get_deepseek_v4_tokenizer
from vllm.tokenizers.deepseek_v32 import get_deepseek_v32_tokenizer


def harmony_ids(sent):
    request = ChatCompletionRequest(**sent)
    instructions, messages = harmony.extract_instructions_from_messages(list(request.messages))
    preamble = harmony.build_harmony_preamble(
        instructions=instructions,
        tools=request.tools,
        reasoning_effort=request.reasoning_effort,
        with_custom_tools=bool(request.tools),
    )
    turns = harmony.parse_chat_inputs_to_harmony_messages(messages)
    return harmony.render_for_completion([*preamble, *turns])


def deepseek_ids(tokenizer, sent):
    request = ChatCompletionRequest(**sent)
    tools = [tool.model_dump() for tool in request.tools or []]
    arguments = sent["chat_template_kwargs"] | {"reasoning_effort": request.reasoning_effort}
    return tokenizer.apply_chat_template(list(request.messages), tools, **arguments)


if __name__ == "__main__":
    folder, requests = json.load(sys.stdin)
    plain = AutoTokenizer.from_pretrained(folder)
    v4, v32 = get_deepseek_v4_tokenizer(plain), get_deepseek_v32_tokenizer(plain)
    ids = {
        "harmony": [harmony_ids(request) for request in requests],
        "deepseek_v4": [deepseek_ids(v4, request) for request in requests],
        "deepseek_v32": [deepseek_ids(v32, request) for request in requests],
    }
    print("\n" + json.dumps(ids))  # vLLM logs to the same stream.
