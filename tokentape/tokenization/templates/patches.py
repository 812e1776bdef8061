"""Patching the templates that rewrite earlier turns, so that a conversation only grows.

A patched template holds both versions, and its arguments choose between them.
"""

import re

from tokentape.model.jsonio import JsonObject

PRESERVING: JsonObject = {
    "preserve_thinking": True,
    "clear_thinking": False,
    "drop_thinking": False,
}
_REMOVING: JsonObject = {option: not value for option, value in PRESERVING.items()}

_HEAD = (
    "{#- tokentape: history is kept unless its removal is asked for -#}"
    "{%- if preserve_thinking | default(true) and not clear_thinking | default(false)"
    " and not drop_thinking | default(false) %}"
    "{%- set preserve_thinking = true %}{%- set clear_thinking = false %}"
)
_ELSE = "{% else %}{%- set preserve_thinking = false %}{%- set clear_thinking = true %}{# stock #}"
_END = "{% endif %}"

# Where the generation prompt opens the block, a newline in the reasoning is one more.
_OPENS_REASONING = r"<think>\n'"
_UNLESS_SAMPLED = r"('' if reasoning_content.startswith('\n') else '\n')"

_LAST_QUERY = r"(?:ns\w*\.)?last_(?:query|user|non_tool_call_assistant)\w*"
_KEEP_REASONING = [
    # Qwen, GLM, MiniMax and Gemma 4 compare a turn's position with the last user message.
    (rf"loop\.index0 > {_LAST_QUERY}", "true"),
    # Kimi K2.5 splits the messages there, and blanks the reasoning in the first part.
    (r"(set hist_msgs = )messages\[:[^\]]*\]", r"\1[]"),
    (r"(set suffix_msgs = )messages\[[^\]]*:\]", r"\1messages"),
    # Gemma 4 trims an answer while it cuts the reasoning out of it.
    (r"(\{\{- ns\.result) \| trim", r"\1"),
]
_KEEP_TEXT = [
    # Qwen3 leaves out an empty block, which the model wrote all the same.
    (
        r"loop\.last or \(not loop\.last and reasoning_content\)",
        "message.reasoning_content is string or (enable_thinking is false)",
    ),
    (r"if '</think>' in content", "if false"),
    # Parsers differ in whether they leave the newlines around the reasoning in its field.
    (
        r"<think>\\n' \+ reasoning_content(?:\.strip\('\\n'\))? \+ '\\n</think>\\n\\n' \+ "
        r"content(?:\.lstrip\('\\n'\))?",
        r"<think>' + ('' if reasoning_content.startswith('\\n') else '\\n') + reasoning_content"
        r" + ('' if reasoning_content.endswith('\\n') else '\\n') + '</think>'"
        r" + ('' if content.startswith('\\n\\n') else '\\n\\n') + content",
    ),
    (r"(set reasoning_content = reasoning_content)\s*\|\s*trim", r"\1"),
    (
        r"set content = (render_content\(message\.content, true\))\|trim",
        r"set content = \1 if message.role == 'assistant' else \1|trim",
    ),
    # GLM.
    (r"(\+ |\{\{ )((?:reasoning_)?content)\.strip\(\)", r"\1\2"),
    # Gemma 4.
    (r"(thinking_text and true) and message\.get\('tool_calls'\)", r"\1"),
]


def preserves(arguments: JsonObject) -> bool:
    """Whether no template argument asks for history to be removed."""
    return all(bool(arguments.get(name, value)) is value for name, value in PRESERVING.items())


def keeps_history(given: JsonObject, default: bool) -> bool:
    """The options among `given` decide, if there are any."""
    return default if given.keys().isdisjoint(PRESERVING) else preserves(given)


def history_arguments(given: JsonObject, keeps: bool) -> JsonObject:
    """Return every option, as those among `given` have it, or else as the default `keeps` does."""
    return PRESERVING if keeps_history(given, keeps) else _REMOVING


def preserving_template(template: str) -> str:
    """Return the template patched, or as it is if it is patched already or of no known family."""
    stock = template.removesuffix("\n")  # Jinja drops it, but only at the very end.
    patched = _substituted(stock, _KEEP_REASONING)
    if patched == stock or template.startswith(_HEAD):
        return template
    patched = _substituted(patched, _KEEP_TEXT)
    if _OPENS_REASONING in stock.rpartition("add_generation_prompt")[2]:
        patched = patched.replace(_UNLESS_SAMPLED, r"'\n'")
    return f"{_HEAD}{patched}{_ELSE}{stock}{_END}"


def stock_template(template: str) -> str:
    if not template.startswith(_HEAD):
        return template
    return template.partition(_ELSE)[2].removesuffix(_END) + "\n"


def _substituted(template: str, patches: list[tuple[str, str]]) -> str:
    for pattern, replacement in patches:
        template = re.sub(pattern, replacement, template)
    return template
