"""Responses tools as Chat functions, and the way back from a function's name."""

from dataclasses import dataclass
from typing import Any

from tokentape.model.jsonio import JsonObject, as_object
from tokentape.protocols.base import UntranslatableError
from tokentape.protocols.responses.fields import entries, optional, refusal, string, typed
from tokentape.protocols.translating import chat_tool

TOOL_SEARCH = "tool_search"
CUSTOM_ARGUMENT = "input"

_HOSTED = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp"),
    *("programmatic_tool_calling", TOOL_SEARCH),
)
_CALL_TYPES = {
    "function": "function_call",
    "custom": "custom_tool_call",
    TOOL_SEARCH: "tool_search_call",
}
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
    "required": [CUSTOM_ARGUMENT],
}


@dataclass(frozen=True, slots=True)
class Callee:
    """A tool as the agent knows it."""

    call_type: str
    name: str
    namespace: str = ""

    @classmethod
    def of(cls, call_type: str, holder: JsonObject, where: str) -> "Callee":
        if call_type == _CALL_TYPES[TOOL_SEARCH]:
            return cls(call_type, TOOL_SEARCH)
        namespace = optional(holder.get("namespace"), str, f"{where}.namespace")
        return cls(call_type, string(holder, "name", where), namespace)

    @property
    def chat_name(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class Toolbox:
    """The tools on offer in one request."""

    def __init__(self) -> None:
        self.left_out: list[str] = []
        self._callees: dict[str, Callee] = {}
        self._functions: dict[str, JsonObject] = {}

    def add(self, tools: Any, where: str) -> None:
        for tool, place in entries(tools, where):
            kind = string(tool, "type", place)
            if kind == "namespace":
                self._add_namespace(tool, place)
            elif kind.startswith(_HOSTED) and tool.get("execution") != "client":
                self.left_out.append(kind)
            else:
                self._add(tool, place)

    def callee(self, chat_name: str) -> Callee:
        """A name that the model made up reaches the agent as it is, to be answered as unknown."""
        return self._callees.get(chat_name) or Callee(_CALL_TYPES["function"], chat_name)

    @property
    def chat_names(self) -> list[str]:
        return list(self._functions)

    def chat_fields(self, choice: Any) -> JsonObject:
        """Return Chat's `tools` and `tool_choice`."""
        functions = self._functions
        if as_object(choice).get("type") == "allowed_tools":
            allowed = {
                self._chosen(tool, place)
                for tool, place in entries(choice.get("tools"), "tool_choice.tools")
                if tool.get("type") not in self.left_out
            }
            functions = {name: tool for name, tool in functions.items() if name in allowed}
            choice = choice.get("mode")
        if isinstance(choice, dict):
            choice = {"type": "function", "function": {"name": self._chosen(choice, "tool_choice")}}
        elif choice not in (None, "auto", "none", "required"):
            raise refusal("tool_choice", repr(choice))
        if functions:
            return {"tools": list(functions.values())} | ({"tool_choice": choice} if choice else {})
        if choice == "required":
            raise UntranslatableError("tool_choice is 'required', but no tool is left to call.")
        return {}

    def _add_namespace(self, namespace: JsonObject, where: str) -> None:
        name = string(namespace, "name", where)
        # Said once, since a namespace may have a long description and many tools.
        preface = optional(namespace.get("description"), str, f"{where}.description")
        for tool, place in entries(namespace.get("tools"), f"{where}.tools"):
            self._add(tool | {"namespace": name}, place, preface)
            preface = ""

    def _add(self, tool: JsonObject, where: str, preface: str = "") -> None:
        callee = _callee(tool, where)
        name = callee.chat_name
        if self._callees.setdefault(name, callee) != callee:
            raise UntranslatableError(f"{where} and an earlier tool would both be called {name!r}.")
        description, parameters = tool.get("description"), tool.get("parameters")
        grammar = ""
        if tool["type"] == "custom":
            parameters, grammar = _CUSTOM_PARAMETERS, _grammar(tool, where)
        if preface or grammar:
            texts = (preface, optional(description, str, f"{where}.description"), grammar)
            description = "\n\n".join(filter(None, texts))
        self._functions[name] = chat_tool(name, description, parameters)

    def _chosen(self, choice: JsonObject, where: str) -> str:
        callee = _callee(choice, where)
        if callee.chat_name in self._callees:
            return callee.chat_name
        namesakes = [name for name, known in self._callees.items() if known.name == callee.name]
        if callee.namespace or len(namesakes) != 1:
            raise UntranslatableError(f"{where} names {callee.name!r}, which is not one of tools.")
        return namesakes[0]


def _callee(tool: JsonObject, where: str) -> Callee:
    kind = string(tool, "type", where)
    if kind not in _CALL_TYPES:
        raise refusal(where, f"a tool of type {kind!r}", "Declare it as a function.")
    return Callee.of(_CALL_TYPES[kind], tool, where)


def _grammar(tool: JsonObject, where: str) -> str:
    """The model is told the grammar. Engines cannot enforce one inside a JSON string."""
    shape = optional(tool.get("format"), dict, f"{where}.format")
    if shape.get("type") != "grammar":
        return ""
    definition = typed(shape.get("definition"), str, f"{where}.format.definition")
    return f"`{CUSTOM_ARGUMENT}` must follow this {shape.get('syntax')} grammar:\n{definition}"
