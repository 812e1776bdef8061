"""Running a Jinja chat template as transformers does, on marked text.

transformers turns its inputs into plain strings, so this environment is our own. The tests hold it
equal to theirs on every template that TRL ships.
"""

import functools
import re
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.filters import do_format, do_indent, make_attrgetter
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokentape.model.jsonio import JsonObject
from tokentape.model.marked import (
    Marked,
    Parts,
    concat,
    escaped,
    join,
    plain,
    retraced,
    safe,
    to_json,
)
from tokentape.tokenization.templates.conversation import Conversation

_WRITES_JSON_TEXT = re.compile(
    r"(?:\{\{-?|[+~]) *[\w.]+(?:\.arguments|(?:\['function'\])?\['arguments'\]) *(?:-?\}\}|[+~])"
)
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = ("index", "index0", "first", "last")


class JinjaFormat:
    takes_messages_as_sent = False
    escapes_bodies = False

    def __init__(self, source: str) -> None:
        self.source: str | None = source

    def render(self, conversation: Conversation) -> str:
        variables = {"documents": None, **conversation.arguments} | {
            "messages": [
                m | {"content": Parts(m["content"])} if type(m.get("content")) is list else m
                for m in conversation.messages
            ],
            "tools": conversation.tools,
            "add_generation_prompt": conversation.add_generation_prompt,
            "strftime_now": conversation.now.strftime,
        }
        return _compile(self.source).render(variables)


@functools.lru_cache(maxsize=64)
def loops_over_content(source: str) -> bool:
    """Whether a template expects content as a list of parts."""
    loops = _ENVIRONMENT.parse(source).find_all(nodes.For)
    return any(_name(loop.iter) == "content" for loop in loops)


@functools.lru_cache(maxsize=64)
def writes_json_text(source: str) -> bool:
    """Whether a template keeps the model's spelling of arguments. The others need an object.

    So does one that prints a string as it is, but has a syntax of its own for an object.
    """
    if not _WRITES_JSON_TEXT.search(source):
        return False
    arguments = {"city": "Oslo"}
    of_text, of_object = (_with_call(source, given) for given in (to_json(arguments), arguments))
    return of_object in (None, of_text) or repr(arguments) in str(of_object)


def _with_call(source: str, arguments: Any) -> str | None:
    call = {
        "id": "call00001",
        "type": "function",
        "function": {"name": "f", "arguments": arguments},
    }
    messages: list[JsonObject] = [{"role": "user", "content": "Go"}]
    messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
    tokens = {"bos_token": "", "eos_token": ""}
    try:
        return JinjaFormat(source).render(Conversation(messages, [], tokens, False, datetime.min))
    except Exception:  # A template is a program, and can fail in any way.
        return None


def _name(node: nodes.Node | None) -> Any:
    if isinstance(node, nodes.Filter):
        return _name(node.node)
    if isinstance(node, nodes.Getitem):
        return node.arg.value if isinstance(node.arg, nodes.Const) else _name(node.node)
    return getattr(node, "attr", None) or getattr(node, "name", None)


class _GenerationTag(Extension):
    """`{% generation %}` only tells transformers where assistant turns are."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Environment(ImmutableSandboxedEnvironment):
    concat = staticmethod(concat)
    intercepted_binops = frozenset("%")
    _verdicts: ClassVar[dict[tuple[type, str], bool]] = {}

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        result = super().call_binop(context, operator, left, right)
        values = right if isinstance(right, tuple) else [right]
        return retraced(result, values) if type(result) is str else result

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        formats = super().wrap_str_format(value)
        return formats and _retracing(formats)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Nearly all are a message's keys, which Jinja finds only after an AttributeError.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _LOOP_COUNTERS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # The sandbox judges by type and name alone, and took a fifth of a long rendering for it.
        if (key := (type(obj), attr)) not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The template's own strings are plain, and these two methods take marked ones in.
        owner = getattr(function, "__self__", None)
        if type(owner) is str and function.__name__ in ("join", "replace"):
            function = getattr(Marked(owner, []), function.__name__)
        return super().call(context, function, *args, **kwargs)


def _join(values: Iterable[Any], d: str = "", attribute: str | int | None = None) -> str:
    if attribute is not None:
        values = map(make_attrgetter(_ENVIRONMENT, attribute), values)
    return join(str(d), map(str, values))


def _retracing(function: Callable[..., str]) -> Callable[..., str]:
    def retracing(*args: Any, **kwargs: Any) -> str:
        return retraced(plain(function(*args, **kwargs)), [*args, *kwargs.values()])

    return retracing


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_ENVIRONMENT = _Environment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_ENVIRONMENT.filters.update(tojson=to_json, join=_join, safe=safe, escape=escaped, e=escaped)
_ENVIRONMENT.filters.update(indent=_retracing(do_indent), format=_retracing(do_format))
_ENVIRONMENT.globals.update(raise_exception=_raise)


@functools.lru_cache(maxsize=64)
def _compile(source: str) -> jinja2.Template:
    template = _ENVIRONMENT.from_string(source)
    # Jinja has no hook for `~`. This reaches into compiled code, which is why Jinja is pinned.
    template.root_render_func.__globals__["str_join"] = lambda values: concat(map(str, values))
    return template
