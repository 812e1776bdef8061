"""Response templates, in transformers' form, for the families whose tokenizers carry none.

Nothing here says which model has which. One is used once it has read that model's own turns.
"""

# ruff: noqa: RUF001

from tokentape.model.jsonio import JsonObject
from tokentape.model.messages import THINK_END

# Bounded, since text that may yet become a delimiter is searched again with every token.
_BLANK = r"\s{0,16}"
_TURN_STARTS = (
    r"<\|im_start\|>assistant\n",
    r"<\|assistant\|>",
    r"<\|start_header_id\|>assistant<\|end_header_id\|>\n\n",
    # After a tool's result, DeepSeek goes on without a header.
    r"<｜Assistant｜>|<｜tool▁outputs?▁end｜>|</function_results>",
)
_THINKING = {"open_pattern": rf"\A{_BLANK}(?:<think>|(?={THINK_END}))", "close": THINK_END}


def _call(name: str = "{name}", arguments: str = "{content}", **field: object) -> JsonObject:
    function = {"name": name, "arguments": arguments}
    return field | {"repeats": True, "transform": {"type": "function", "function": function}}


def _tagged(opening: str, argument: str, closing: str, **reading: object) -> JsonObject:
    """`\\G` stops at the first text that is no argument, which makes the call malformed."""
    content_args = {"tag_pattern": rf"\G\s*{argument}", **reading}
    return _call(
        open_pattern=opening, close_pattern=closing, content="xml-inline", content_args=content_args
    )


def _value(next_argument: str) -> str:
    """One that is never closed must not take the next argument in."""
    return rf"(?P<value>(?:(?!{next_argument}).)*?)"


def _last_or_before(block_end: str, next_call: str) -> str:
    """DeepSeek puts a block around its calls. The first takes its start, and the last its end."""
    return rf"{_BLANK}(?:{block_end}|(?={next_call}|<｜end▁of▁sentence｜>)|\Z)"


_V3_CALL = rf"(?:<｜tool▁calls▁begin｜>{_BLANK})?<｜tool▁call▁begin｜>"
_V3_END = "<｜tool▁call▁end｜>" + _last_or_before("<｜tool▁calls▁end｜>", "<｜tool▁call▁begin｜>")
_DSML_BLOCK = "｜DSML｜(?:function_calls|tool_calls| calls)>"
_NAME = r"(?P<name>[^\s<>{\"]{1,256})"

_CALLS = {
    "Qwen3": _call(
        "{content.name}",
        "{content.arguments}",
        open="<tool_call>",
        close="</tool_call>",
        content="json",
    ),
    "Qwen3-Coder, Qwen3.5 and 3.6": _tagged(
        rf"<tool_call>{_BLANK}<function={_NAME}>",
        rf"<parameter=(?P<key>[^<>\n]+)>\n?{_value('<parameter=')}\n?</parameter>",
        rf"</function>{_BLANK}</tool_call>",
    ),
    "GLM": _tagged(
        rf"<tool_call>{_NAME}(?![^\s<])",
        rf"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>{_value('<arg_key>')}</arg_value>",
        "</tool_call>",
    ),
    "Llama 3": _call(
        "{content.name}",
        "{content.parameters}",
        open_pattern=rf'\A{_BLANK}(?:<\|python_tag\|>)?(?=\{{{_BLANK}"name")',
        content="json",
    ),
    "DeepSeek V3 and R1": _call(
        open_pattern=rf"{_V3_CALL}function<｜tool▁sep｜>{_NAME}\n```json",
        close_pattern=rf"```{_BLANK}{_V3_END}",
    ),
    "DeepSeek V3.1": _call(open_pattern=f"{_V3_CALL}{_NAME}<｜tool▁sep｜>", close_pattern=_V3_END),
    "DeepSeek V3.2 and V4": _tagged(
        rf'(?:(?:\n\n)?<{_DSML_BLOCK}{_BLANK})?<｜DSML｜ ?invoke name="{_NAME}">',
        r'<｜DSML｜ ?parameter name="(?P<key>[^"]+)" string="(?P<is_text>true|false)">'
        f"{_value('<｜DSML｜')}</｜DSML｜ ?parameter>",
        "</｜DSML｜ ?invoke>" + _last_or_before(f"</{_DSML_BLOCK}", "<｜DSML｜ ?invoke"),
        value_parser_by={"group": "is_text", "parsers": {"false": {"name": "json"}}},
    ),
}

_AUTHOR, _CHANNEL = r"(?:<\|start\|>assistant)?", r"<\|channel\|>"
_RECIPIENT = rf" to=functions\.{_NAME}"
_BODY = r"(?: ?(?:<\|constrain\|>)?json)?<\|message\|>"
_HARMONY_ENDS = ["<|end|>", "<|return|>", "<|call|>"]
_HARMONY = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "thinking": {"open_pattern": f"{_AUTHOR}{_CHANNEL}analysis{_BODY}", "close": _HARMONY_ENDS},
        "content": {
            "open_pattern": f"{_AUTHOR}{_CHANNEL}(?:final|commentary){_BODY}",
            "close": _HARMONY_ENDS,
        },
        "tool_calls": _call(
            open_pattern=rf"{_AUTHOR}(?:{_RECIPIENT}{_CHANNEL}\w+|{_CHANNEL}\w+{_RECIPIENT}){_BODY}",
            close=_HARMONY_ENDS,
        ),
        # What has no proper header is text, and is not lost.
        "rest": {},
    },
}


def built_in(*, thinks: bool) -> list[JsonObject]:
    """`thinks` is whether the model's chat template knows the tag that ends reasoning."""
    fields: JsonObject = {"content": {}} | ({"thinking": _THINKING} if thinks else {})
    anchor = {"start_anchor_pattern": "|".join(_TURN_STARTS)}
    tagged = [anchor | {"fields": fields | {"tool_calls": calls}} for calls in _CALLS.values()]
    return [*tagged, _HARMONY]
