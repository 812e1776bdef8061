"""A rollout on a real vocabulary, as an engine with the model's stock template would serve it."""

import json

from tests.support.conversations import TOOLS, call, result, says, system
from tests.support.draws import draw
from tests.support.toy import user
from tests.support.vocabularies import STOCK, tokenizer
from tokentape.model import clock

_QWEN = "{reasoning}\n</think>\n\n{text}<|im_end|>"
_QWEN_CALL = "<tool_call>\n<function=get_weather>\n<parameter=city>\nParis\n</parameter>\n"
_QWEN_CALL += "</function>\n</tool_call>"
_HARMONY = "<|channel|>analysis<|message|>{reasoning}<|end|><|start|>assistant"
_DEEPSEEK = "{reasoning}</think>{text}<｜end▁of▁sentence｜>"
_DEEPSEEK_CALL = '\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="get_weather">\n'
_DEEPSEEK_CALL += '<｜DSML｜parameter name="city" string="true">Paris</｜DSML｜parameter>\n'
_DEEPSEEK_CALL += "</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
_JSON_CALL = json.dumps({"name": "get_weather", "arguments": {"city": "Paris"}})

# What each model writes for an answer, what it writes for a call, and the `text` of that.
_SPELLINGS = {
    "qwen3": ("<think>\n" + _QWEN, "<think>\n" + _QWEN, f"<tool_call>\n{_JSON_CALL}\n</tool_call>"),
    "qwen3.5": (_QWEN, _QWEN, _QWEN_CALL),
    "qwen3.6": (_QWEN, _QWEN, _QWEN_CALL),
    "gpt-oss": (
        _HARMONY + "<|channel|>final<|message|>{text}<|return|>",
        _HARMONY + "<|channel|>commentary to=functions.get_weather <|constrain|>json"
        "<|message|>{text}<|call|>",
        '{"city": "Paris"}',
    ),
    "deepseek-v4": (_DEEPSEEK, _DEEPSEEK, _DEEPSEEK_CALL),
}

TEXT = [system("Be brief"), user("Hello"), says("Hi", "Greet"), user("Bye"), says("Bye", "Part")]
WITH_TOOLS = [
    system("Be brief"),
    user("Weather"),
    says("", "Look", call(1, "get_weather", city="Paris")),
    result(1, "get_weather", "Sunny"),
    says("It is sunny", "Report"),
    user("Thanks"),
    says("Welcome", "Be polite"),
]


def sampled_text(family, reply):
    answering, calling, written = _SPELLINGS[family]
    form, text = (calling, written) if "tool_calls" in reply else (answering, reply["content"])
    return form.format(reasoning=reply["reasoning_content"], text=text)


def rollout(family, messages, history=None):
    """Return an exchange for each reply among the messages."""
    loaded, exchanges = tokenizer(family), []
    tools = TOOLS if any("tool_calls" in message for message in messages) else None
    if history is None:  # DeepSeek's own encoder drops nothing where there are tools.
        history = {} if tools and family == "deepseek-v4" else STOCK
    for at, reply in enumerate(messages):
        if reply["role"] == "assistant":
            request = {"messages": messages[:at], "tools": tools}
            prompt = loaded.apply_chat_template(
                messages[:at], tools, add_generation_prompt=True, return_dict=False, **history
            )
            output = loaded.encode(sampled_text(family, reply), add_special_tokens=False)
            now = clock.now()
            exchanges.append(
                draw(prompt, output, request=request, reply=reply, started_at=now, ended_at=now)
            )
    return exchanges
