"""The formats of DeepSeek V3.2 and V4, which ship no template. The tests compare us with vLLM's."""

# ruff: noqa: RUF001

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from tokentape.engines.preprocessing import texts_of
from tokentape.model.jsonio import JsonObject
from tokentape.model.marked import concat, join, mark_json, to_json
from tokentape.tokenization.templates.conversation import SCHEMA, Conversation
from tokentape.tokenization.templates.patches import preserves

DSML = "｜DSML｜"
_BEGIN, _END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
_USER, _ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
_V32_OPENERS = {"system": "", "user": _USER, "developer": f"{_USER}\n\n# The user's message is: "}
_ASKING = ("user", "developer")


class _DeepSeek:
    source: str | None = None
    takes_messages_as_sent = False
    escapes_bodies = False
    _calls_tag: str
    _between_parts: str

    def __init__(self, preserving: bool) -> None:
        self._preserving = preserving

    def _keeps(self, conversation: Conversation) -> bool:
        return self._preserving and preserves(conversation.arguments)

    def _text(self, message: JsonObject) -> str:
        return join(self._between_parts, texts_of(message))

    def _reply(self, message: JsonObject, thinks: bool) -> str:
        """Return an assistant turn, from the tag with which its generation prompt ended."""
        reasoning = "<think>" + message.get("reasoning_content", "") if thinks else ""
        calls = [_invoke(call["function"]) for call in message.get("tool_calls", [])]
        tag = f"{DSML}{self._calls_tag}>"
        block = f"\n\n<{tag}\n" + join("\n", calls) + f"\n</{tag}" if calls else ""
        return concat([reasoning, "</think>", self._text(message), block, _END])


class DeepSeekV32(_DeepSeek):
    _calls_tag = "function_calls"
    _between_parts = "\n"

    def render(self, conversation: Conversation) -> str:
        messages, arguments = conversation.messages, conversation.arguments
        thinks = bool(arguments.get("thinking") or arguments.get("enable_thinking"))
        keeps, last_question = self._keeps(conversation), _last(messages, _ASKING)
        tools = _tools(conversation, V32_TOOLS)
        has_host = arguments.get("as_deepseek_does") and messages[0]["role"] == "system"
        parts = [_BEGIN, "" if has_host else tools]
        header, at = _ASSISTANT, 0
        for role, run in groupby(messages, lambda message: message["role"]):
            group = list(run)
            if role == "tool":
                results = ["\n<result>" + self._text(message) + "</result>" for message in group]
                parts += ["\n\n<function_results>", *results, "\n</function_results>"]
            for message in group:
                if role == "assistant":
                    is_current = thinks and at > last_question
                    shown = "reasoning_content" in message if keeps else is_current
                    parts += [header, self._reply(message, shown)]
                elif role != "tool":
                    parts += [_V32_OPENERS[role], self._text(message)]
                    parts += [tools] if has_host and at == 0 else []
                header, at = "\n\n" if role == "tool" else _ASSISTANT, at + 1
                if role in _ASKING and messages[at:] and messages[at]["role"] != "assistant":
                    parts += [header, "</think>"]
        if conversation.add_generation_prompt:
            parts += [header, "<think>" if thinks else "</think>"]
        return concat(parts)


class DeepSeekV4(_DeepSeek):
    TOKEN = "<｜latest_reminder｜>"
    """V3.2 lacks it."""
    _calls_tag = "tool_calls"
    _between_parts = "\n\n"

    def render(self, conversation: Conversation) -> str:
        if conversation.arguments.get("as_deepseek_does"):
            conversation = _as_the_recipe_has_it(conversation)
        arguments, tools = conversation.arguments, _tools(conversation, V4_TOOLS)
        switches = [
            arguments[name] for name in ("thinking", "enable_thinking") if name in arguments
        ]
        effort = arguments.get("reasoning_effort")
        thinks = (any(switches) or not switches) and effort != "none"
        keeps = self._keeps(conversation)
        # Stock encoders keep all reasoning where there are tools, whatever they are told.
        drops = (
            not keeps if self._preserving else arguments.get("drop_thinking", True) and not tools
        )
        messages = list(_results_in_call_order(conversation.messages))
        if tools and all(message["role"] != "system" for message in messages):
            messages.insert(0, {"role": "system"})
        last_question = _last(messages, (*_ASKING, "tool"))
        parts, previous = [_BEGIN, _effort_text(effort) if thinks else ""], None
        for at, message in enumerate(messages):
            role, text = message["role"], self._text(message)
            if role == "assistant":
                is_current = thinks and not (drops and at < last_question)
                shown = "reasoning_content" in message if keeps else is_current
                parts += [_ASSISTANT, self._reply(message, shown)]
            elif role == "system":
                parts, tools = [*parts, text, tools], ""
            elif role == "developer":
                parts += [] if thinks and drops and at < last_question else [_USER, text]
            else:
                body = "<tool_result>" + text + "</tool_result>" if role == "tool" else text
                parts += ["\n\n" if previous in ("user", "tool") else _USER, body]
            previous = role
        if conversation.add_generation_prompt:
            parts += [_ASSISTANT, "<think>" if thinks else "</think>"]
        return concat(parts)


def _as_the_recipe_has_it(conversation: Conversation) -> Conversation:
    """`deepseek-recipe` knows no developer, and writes three fields of each tool."""
    messages = [
        m | {"role": "system"} if m["role"] == "developer" else m for m in conversation.messages
    ]
    blank = {"name": "", "description": "", "parameters": {}}
    tools = [
        {"function": mark_json({k: t["function"].get(k) or v for k, v in blank.items()}, SCHEMA)}
        for t in conversation.tools or []
    ]
    return replace(conversation, messages=messages, tools=tools)


def _effort_text(effort: object) -> str:
    if effort in ("minimal", "low", "medium"):
        return ""
    return V4_MAX_EFFORT if effort == "max" else V4_HIGH_EFFORT


def _tools(conversation: Conversation, text: str) -> str:
    if not conversation.tools:
        return ""
    before, _, after = text.partition("{tool_schemas}")
    schemas = join("\n", (to_json(tool["function"]) for tool in conversation.tools))
    return concat(["\n\n", before, schemas, after])


def _invoke(function: JsonObject) -> str:
    parameters = []
    for key, value in function["arguments"].items():
        is_text = isinstance(value, str)
        head = f'<{DSML}parameter name="' + key + f'" string="{str(is_text).lower()}">'
        parameters.append(head + (value if is_text else to_json(value)) + f"</{DSML}parameter>")
    head = f'<{DSML}invoke name="' + function["name"] + '">\n'
    return concat([head, join("\n", parameters), f"\n</{DSML}invoke>"])


def _results_in_call_order(messages: list[JsonObject]) -> Iterator[JsonObject]:
    order: dict[object, int] = {}
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        group = list(run)
        if is_result:
            group.sort(key=lambda message: order.get(message.get("tool_call_id"), 0))
        for calls in (message["tool_calls"] for message in group if "tool_calls" in message):
            order = {call.get("id"): at for at, call in enumerate(calls)}
        yield from group


def _last(messages: list[JsonObject], roles: tuple[str, ...]) -> int:
    return max((at for at, message in enumerate(messages) if message["role"] in roles), default=-1)


# The fixed text that the formats put into a prompt. The models were trained on it.
V32_TOOLS = (
    "## Tools\n"
    "You have access to a set of tools you can use to answer the user's question.\n"
    'You can invoke functions by writing a "<｜DSML｜function_calls>" block like the '
    "following as part of your reply to the user:\n"
    "<｜DSML｜function_calls>\n"
    '<｜DSML｜invoke name="$FUNCTION_NAME">\n'
    '<｜DSML｜parameter name="$PARAMETER_NAME" '
    'string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>\n'
    "...\n"
    "</｜DSML｜invoke>\n"
    '<｜DSML｜invoke name="$FUNCTION_NAME2">\n'
    "...\n"
    "</｜DSML｜invoke>\n"
    "</｜DSML｜function_calls>\n"
    "String and scalar parameters should be specified as is without any escaping or "
    'quotes, while lists and objects should use JSON format. The "string" attribute '
    'should be set to "true" for string type parameters and "false" for other types '
    "(numbers, booleans, arrays, objects).\n"
    "If the thinking_mode is enabled, then after function results you should strongly"
    " consider outputting a thinking block. Here is an example:\n"
    "<｜DSML｜function_calls>\n"
    "...\n"
    "</｜DSML｜function_calls>\n"
    "<function_results>\n"
    "...\n"
    "</function_results>\n"
    "<think>...thinking about results</think>\n"
    "Here are the functions available in JSONSchema format:\n"
    "<functions>\n"
    "{tool_schemas}\n"
    "</functions>\n"
)

V4_TOOLS = (
    "## Tools\n\n"
    "You have access to a set of tools to help answer the user's question. You can "
    'invoke tools by writing a "<｜DSML｜tool_calls>" block like the following:\n\n'
    "<｜DSML｜tool_calls>\n"
    '<｜DSML｜invoke name="$TOOL_NAME">\n'
    '<｜DSML｜parameter name="$PARAMETER_NAME" '
    'string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>\n'
    "...\n"
    "</｜DSML｜invoke>\n"
    '<｜DSML｜invoke name="$TOOL_NAME2">\n'
    "...\n"
    "</｜DSML｜invoke>\n"
    "</｜DSML｜tool_calls>\n\n"
    'String parameters should be specified as is and set `string="true"`. For all '
    "other types (numbers, booleans, arrays, objects), pass the value in JSON format "
    'and set `string="false"`.\n\n'
    "If thinking_mode is enabled (triggered by <think>), you MUST output your "
    "complete reasoning inside <think>...</think> BEFORE any tool calls or final "
    "response.\n\n"
    "Otherwise, output directly after </think> with tool calls or final response.\n\n"
    "### Available Tool Schemas\n\n"
    "{tool_schemas}\n\n"
    "You MUST strictly follow the above defined tool name and parameter schemas to "
    "invoke tool calls.\n"
)

V4_HIGH_EFFORT = (
    "Reasoning Effort: Absolute maximum with no shortcuts permitted.\n"
    "You MUST be very thorough in your thinking and comprehensively decompose the "
    "problem to resolve the root cause, rigorously stress-testing your logic against "
    "all potential paths, edge cases, and adversarial scenarios.\n"
    "Explicitly write out your entire deliberation process, documenting every "
    "intermediate step, considered alternative, and rejected hypothesis to ensure "
    "absolutely no assumption is left unchecked.\n\n"
)

V4_MAX_EFFORT = (
    "Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.\n"
    "You MUST reason with the utmost depth and rigor, leaving absolutely nothing to "
    "chance: exhaustively decompose the problem into its most fundamental components,"
    " trace every causal chain to its root, and resolve the underlying cause rather "
    "than any surface symptom.\n"
    "Do not stop reasoning until you have independently verified the solution from "
    "multiple angles and are certain that no assumption remains unchecked and no "
    "error remains undiscovered.\n\n"
)
