"""Responses tools as Chat functions, and the way back from a function's name."""

from collections.abc import Iterable
from dataclasses import dataclass

from tokentape.model.jsonio import JsonObject
from tokentape.protocols.base import UntranslatableError
from tokentape.protocols.translating import Field, chat_tool

_TOOL_SEARCH = "tool_search"
CUSTOM_ARGUMENT = "input"

_HOSTED = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp"),
    *("programmatic_tool_calling", "clock", "video_read", _TOOL_SEARCH),
)
CALL_TYPES = {
    "function": "function_call",
    "custom": "custom_tool_call",
    _TOOL_SEARCH: "tool_search_call",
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
    def of(cls, call_type: str, holder: Field) -> "Callee":
        if call_type == CALL_TYPES[_TOOL_SEARCH]:
            return cls(call_type, _TOOL_SEARCH)
        return cls(call_type, holder.need("name", str), holder.get("namespace", str))

    @property
    def chat_name(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class Toolbox:
    """The tools on offer in one request."""

    def __init__(self) -> None:
        self.left_out: list[str] = []
        self._callees: dict[str, Callee] = {}
        self._functions: dict[str, JsonObject] = {}
        self._withdrawn: set[str] = set()

    def add(self, tools: Iterable[Field]) -> None:
        for tool in tools:
            if tool.tag == "namespace":
                self._add_namespace(tool)
            elif _is_hosted(tool):
                self.left_out.append(tool.tag)
            else:
                self._add(tool)

    def update(self, change: Field) -> None:
        """Apply the `tools` of a `configuration_update` item."""
        if change.value.get("replace") is not None:
            self._withdrawn = set(self._functions)
        for reference in change.children("remove"):
            self._withdrawn |= self._meant_by(reference)
        for entry in (*change.children("replace"), *change.children("add")):
            if (tool := entry.child("definition")).value:
                self.add([tool])
            self._withdrawn -= self._meant_by(tool if tool.value else entry.child("reference"))

    def callee(self, chat_name: str) -> Callee:
        """A name that the model made up reaches the agent as it is, to be answered as unknown."""
        return self._callees.get(chat_name) or Callee(CALL_TYPES["function"], chat_name)

    @property
    def chat_names(self) -> list[str]:
        return list(self._functions)

    def chat_fields(self, request: Field) -> JsonObject:
        """Return Chat's `tools` and `tool_choice`."""
        functions = {k: tool for k, tool in self._functions.items() if k not in self._withdrawn}
        choice = request.value.get("tool_choice")
        if isinstance(choice, dict):
            chosen = request.child("tool_choice")
            if chosen.tag == "allowed_tools":
                allowed = {self._named(t) for t in chosen.children("tools") if not _is_hosted(t)}
                functions = {name: tool for name, tool in functions.items() if name in allowed}
                choice = chosen.get("mode", str)
            else:
                choice = {"type": "function", "function": {"name": self._named(chosen)}}
        elif choice not in (None, "auto", "none", "required"):
            raise UntranslatableError("tool_choice must be auto, none, required or an object.")
        if functions:
            return {"tools": list(functions.values())} | ({"tool_choice": choice} if choice else {})
        if choice == "required":
            raise UntranslatableError("tool_choice is 'required', but no tool is left to call.")
        return {}

    def _meant_by(self, tool: Field) -> set[str]:
        if tool.tag == "namespace":
            space = tool.need("name", str)
            return {name for name, known in self._callees.items() if known.namespace == space}
        return {_callee(tool).chat_name} if tool.tag in CALL_TYPES else set()

    def _add_namespace(self, namespace: Field) -> None:
        name = namespace.need("name", str)
        # Said once, since a namespace may have a long description and many tools.
        preface = namespace.get("description", str)
        for tool in namespace.children("tools"):
            self._add(Field(tool.value | {"namespace": name}, tool.path), preface)
            preface = ""

    def _add(self, tool: Field, preface: str = "") -> None:
        callee = _callee(tool)
        name = callee.chat_name
        if self._callees.setdefault(name, callee) != callee:
            raise tool.refusal(f"a second tool called {name!r}", "Rename one of them.")
        description, parameters = tool.value.get("description"), tool.value.get("parameters")
        grammar = ""
        if tool.tag == "custom":
            parameters, grammar = _CUSTOM_PARAMETERS, _grammar(tool.child("format"))
        if preface or grammar:
            texts = (preface, tool.get("description", str), grammar)
            description = "\n\n".join(filter(None, texts))
        strict = tool.get("strict", bool)
        self._functions[name] = chat_tool(name, description, parameters, strict=strict)

    def _named(self, choice: Field) -> str:
        callee = _callee(choice)
        if callee.chat_name in self._callees:
            return callee.chat_name
        namesakes = [name for name, known in self._callees.items() if known.name == callee.name]
        if callee.namespace or len(namesakes) != 1:
            raise UntranslatableError(f"{choice.path}name, {callee.name!r}, is not one of tools.")
        return namesakes[0]


def _is_hosted(tool: Field) -> bool:
    return tool.tag.startswith(_HOSTED) and tool.get("execution", str) != "client"


def _callee(tool: Field) -> Callee:
    if tool.tag not in CALL_TYPES:
        raise tool.refusal(f"a tool of type {tool.tag!r}", "Declare it as a function.")
    return Callee.of(CALL_TYPES[tool.tag], tool)


def _grammar(shape: Field) -> str:
    """The model is told the grammar. Engines cannot enforce one inside a JSON string."""
    if shape.get("type", str) != "grammar":
        return ""
    syntax, definition = shape.get("syntax", str), shape.need("definition", str)
    return f"`{CUSTOM_ARGUMENT}` must follow this {syntax} grammar:\n{definition}"
