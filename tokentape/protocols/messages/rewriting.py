"""Stand-ins for the Messages blocks that have no Chat form."""

from tokentape.model.jsonio import JsonObject
from tokentape.protocols.messages.request import TOOL_LOADED
from tokentape.protocols.stand_ins import StandIns
from tokentape.protocols.translating import SUMMARY_HEADING, Field, text_part

_HOSTED_CALLS = ("server_tool_use", "mcp_tool_use")
# No model would learn anything from a notice of these.
_DROPPED = ("redacted_thinking", "fallback", "mcp_tool_listing")


def rewritten(body: JsonObject, stand_ins: StandIns) -> JsonObject:
    """Blocks that are unknown or malformed stay, for the conversion to refuse."""
    rewriter = _Rewriter(Field(body), stand_ins)
    for turn in Field(body).children("messages"):
        rewriter.add(turn)
    return body | {"messages": rewriter.turns, "tools": rewriter.tools}


class _Rewriter:
    def __init__(self, request: Field, stand_ins: StandIns) -> None:
        self.turns: list[JsonObject] = []
        self._stand_ins = stand_ins
        self._tools = [tool.value for tool in request.children("tools")]
        self._removed: list[str] = []

    @property
    def tools(self) -> list[JsonObject]:
        return [tool for tool in self._tools if tool.get("name") not in self._removed]

    def add(self, turn: Field) -> None:
        if not isinstance(turn.value.get("content"), list):
            self.turns.append(turn.value)
            return
        blocks: list[JsonObject] = []
        is_split = False
        for block in turn.children("content"):
            if block.tag.endswith("_tool_result"):
                # The server's result stands inside the reply. In Chat it ends the reply.
                self.turns += [turn.value | {"content": blocks}] if blocks else []
                self.turns.append({"role": "user", "content": [self._hosted_result(block)]})
            elif block.tag == "compaction" and (summary := block.get("content", str)):
                self._stand_ins.rewritten.add(block.tag)
                for change in block.children("tool_changes"):
                    self._change_tools(change)
                # It replaces all that came before it.
                self.turns = [{"role": "user", "content": SUMMARY_HEADING + summary}]
            else:
                blocks.append(self._block(block))
                continue
            blocks, is_split = [], True
        if blocks or not is_split:
            self.turns.append(turn.value | {"content": blocks})

    def _block(self, block: Field) -> JsonObject:
        kind, stand_ins = block.tag, self._stand_ins
        if kind in _HOSTED_CALLS:
            stand_ins.rewritten.add(kind)
            return block.value | {"type": "tool_use"}
        if kind in (*_DROPPED, "compaction"):  # A compaction without a summary has failed.
            stand_ins.left_out.add(kind)
            return text_part("")
        match kind:
            case "tool_result":
                return self._with_content(block)
            case "tool_addition" | "tool_removal":
                return text_part(self._change_tools(block))
            case "browser_state":
                stand_ins.rewritten.add(kind)
                return text_part(stand_ins.spelled(kind, block.value))
            case "container_upload":
                return text_part(stand_ins.notice(kind, "An uploaded file"))
            case "image" if block.child("source").tag == "file":
                return text_part(stand_ins.notice(kind, "An image"))
            case "document":
                return block.value | {"source": self._source(block.child("source"))}
        return block.value

    def _with_content(self, holder: Field) -> JsonObject:
        return holder.value | {"content": [self._block(b) for b in holder.blocks("content")]}

    def _source(self, source: Field) -> JsonObject:
        if source.tag == "content":
            return self._with_content(source)
        if source.tag not in ("base64", "url", "file"):
            return source.value
        what = "A document" if source.tag == "file" else "A PDF"
        notice = self._stand_ins.notice("document", what, source.get("url", str))
        return {"type": "text", "data": notice}

    def _hosted_result(self, block: Field) -> JsonObject:
        self._stand_ins.rewritten.add(block.tag)
        content = block.value.get("content")
        if isinstance(content, dict) and content.get("type") == "web_fetch_result":
            page = block.child("content")
            content = [text_part(page.get("url", str)), self._block(page.child("content"))]
        elif block.tag != "mcp_tool_result":
            content = self._stand_ins.spelled(block.tag, content)
        return block.value | {"type": "tool_result", "content": content}

    def _change_tools(self, change: Field) -> str:
        """Return what the model is told. An MCP server's tools were never on offer."""
        tool = change.child("tool")
        if tool.tag == "tool_definition":
            tool = tool.child("definition")
            others = [t for t in self._tools if t.get("name") != tool.value.get("name")]
            self._tools = [*others, tool.value]
        if tool.get("type", str).startswith("mcp_"):
            self._stand_ins.left_out.add(change.tag)
            return ""
        self._stand_ins.rewritten.add(change.tag)
        name = tool.need("name", str)
        if change.tag == "tool_removal":
            self._removed.append(name)
            return f"Tool removed: {name}"
        self._removed = [other for other in self._removed if other != name]
        self._tools = [
            t | {"defer_loading": False} if t.get("name") == name else t for t in self._tools
        ]
        return f"{TOOL_LOADED}{name}"
