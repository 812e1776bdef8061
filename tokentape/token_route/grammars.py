"""`response_format` and `tool_choice` as a grammar, in the form of xgrammar's structural tags.

On its token route an engine knows nothing of turns. So the grammar also spells out the reasoning
that may come first, and the way in which this model writes a call.
"""

from typing import Any, NamedTuple

from tokentape.engines.token_calls import Grammar, UnservableError
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.token_route.requests import forced_tools, offered_tools
from tokentape.tokenization.templates.reply_syntax import CallSyntax, Lead, ReplySyntax

TAG = "structural_tag"
_ANY_OBJECT = {"type": "object"}
_OPTIONS = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")
_NEWLINES = {"type": "regex", "pattern": r"\n{0,3}"}


class Constraint(NamedTuple):
    whole: Grammar
    deferred: Grammar | None
    """For an engine that begins to apply a grammar once the reasoning is over, if one would do."""
    plain: Grammar | None
    """For one that gets no structural tags. It leaves the model no room to reason."""


def constraint_of(
    request: JsonObject, syntax: ReplySyntax, begun: str, *, is_reasoning: bool
) -> Constraint | None:
    """`begun` is what the prompt has written of the reply, which may have opened its reasoning."""
    forced = forced_tools(request)
    answer = None if forced else _answer_format(request)
    if not forced and not answer:
        return None
    bodies = [(syntax.answer, answer)] if answer else []
    # Under a format, the model may still call a tool instead of answering.
    if tools := forced or offered_tools(request):
        if syntax.calls is None:
            name = "tool_choice" if forced else "response_format beside tools"
            raise UnservableError(f"The token route cannot honour {name} in this model's syntax.")
        is_single = request.get("parallel_tool_calls") is False or isinstance(
            request.get("tool_choice"), dict
        )
        bodies.append((syntax.calls.lead, _calls(tools, syntax.calls, is_single=is_single)))
    alone = _either([_after(lead.alone, body) for lead, body in bodies])
    if request.get("continue_final_message") and not is_reasoning:
        alone = _either([body for _, body in bodies])
    plain = None if is_reasoning or _grammar(alone).kind == TAG else _grammar(alone)
    if not is_reasoning and (begun.strip() or syntax.opens_reasoning is None):
        return Constraint(_grammar(alone), _grammar(alone), plain)
    after = _either([_after_reasoning(lead, body) for lead, body in bodies])
    opening = "" if is_reasoning else syntax.opens_reasoning
    reasoned = _sequence(_tag(opening, {"type": "any_text"}, syntax.closes_reasoning), after)
    if syntax.answer.after_reasoning.strip():
        # Harmony's reasoning is over only in the final channel, which a call never reaches.
        whole, deferred = reasoned if is_reasoning else _either([reasoned, alone]), answer
    elif is_reasoning:
        whole, deferred = reasoned, after
    else:
        # Whether an engine takes this prompt for past its reasoning depends on the earlier turns.
        whole = deferred = _either([reasoned, alone, after])
    return Constraint(_grammar(whole), _grammar(deferred) if deferred else None, plain)


def only(text: str) -> Grammar:
    return _grammar(_text(text))


def _answer_format(request: JsonObject) -> JsonObject | None:
    asked = as_object(request.get("response_format"))
    # Beside OpenAI's field, vLLM has an object and SGLang two fields of its own.
    own = as_object(request.get("structured_outputs")) | jsonio.fields_set(request, "regex", "ebnf")
    if options := [name for name in _OPTIONS if own.get(name)]:
        raise UnservableError(f"The token route cannot honour {', '.join(options)}.")
    match asked.get("type", "text"):
        case "json_schema":
            return _json(as_object(asked.get("json_schema")).get("schema"))
        case "json_object":
            return _json(_ANY_OBJECT)
        case "structural_tag":
            return _structural_tag(asked)
        case kind if kind != "text":
            raise UnservableError(f"The token route cannot honour the response_format {kind!r}.")
    if own.get("json") is not None or own.get("json_object"):
        return _json(_ANY_OBJECT if own.get("json") is None else own["json"])
    if own.get("structural_tag"):
        return _structural_tag(own["structural_tag"])
    if own.get("regex"):
        return {"type": "regex", "pattern": own["regex"]}
    if ebnf := own.get("grammar") or own.get("ebnf"):
        return {"type": "grammar", "grammar": ebnf}
    choices = own.get("choice")
    return _either(list(map(_text, choices))) if choices and isinstance(choices, list) else None


def _json(schema: Any) -> JsonObject:
    if not isinstance(schema := _parsed(schema), dict):
        raise UnservableError("response_format needs a JSON schema, as an object.")
    return {"type": "json_schema", "json_schema": schema}


def _structural_tag(tag: Any) -> JsonObject:
    if not (found := objects([as_object(_parsed(tag)).get("format")])):
        raise UnservableError("The token route cannot honour a structural_tag without a format.")
    return found[0]


def _parsed(value: Any) -> Any:
    return jsonio.load_object(value) if isinstance(value, str) else value


def _calls(tools: list[JsonObject], syntax: CallSyntax, *, is_single: bool) -> JsonObject:
    tags = []
    for function in (tool["function"] for tool in tools):
        schema = _ANY_OBJECT | (function.get("parameters") or {"properties": {}})
        arguments = _json(schema) | {"style": syntax.style}
        tags.append(_tag(function["name"] + syntax.before_arguments, arguments, ""))
    calls: JsonObject = {
        "type": "tags_with_separator",
        "tags": tags,
        "separator": syntax.between or "",
    }
    calls |= {"at_least_one": True, "stop_after_first": is_single or syntax.between is None}
    return _sequence(calls, _text(syntax.end)) if syntax.end else calls


def _after(lead: str, body: JsonObject) -> JsonObject:
    return _sequence(_text(lead), body) if lead else body


def _after_reasoning(lead: Lead, body: JsonObject) -> JsonObject:
    """Not every template shows the blank line that its model writes there."""
    rest = _after(lead.after_reasoning.lstrip("\n"), body)
    # It would stay in the content, where JSON allows it and a pattern or a choice does not.
    may_be_blank = lead.after_reasoning.strip() or body.get("type") == "json_schema"
    return _sequence(_NEWLINES, rest) if may_be_blank else rest


def _grammar(whole: JsonObject) -> Grammar:
    """Every back end and router takes the plain kinds."""
    match whole:
        case {"type": "json_schema", "json_schema": schema} if len(whole) == 2:
            return Grammar("json_schema", jsonio.dumps(schema).decode())
        case {"type": "regex", "pattern": str(pattern)}:
            return Grammar("regex", pattern)
        case {"type": "grammar", "grammar": str(ebnf)} if len(whole) == 2:
            return Grammar("ebnf", ebnf)
    return Grammar(TAG, jsonio.dumps({"type": TAG, "format": whole}).decode())


def _text(text: Any) -> JsonObject:
    return {"type": "const_string", "value": text}


def _tag(begin: str | None, content: JsonObject, end: str) -> JsonObject:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def _sequence(*elements: JsonObject) -> JsonObject:
    return {"type": "sequence", "elements": elements}


def _either(elements: list[JsonObject]) -> JsonObject:
    return elements[0] if len(elements) == 1 else {"type": "or", "elements": elements}
