"""Stand-ins for the Responses items and parts that have no Chat form."""

from contextlib import suppress

from tokentape.model.images import bytes_in
from tokentape.model.jsonio import JsonObject, as_object
from tokentape.model.messages import arguments_text
from tokentape.protocols.responses.items import chat_messages, is_sealed_elsewhere
from tokentape.protocols.stand_ins import StandIns
from tokentape.protocols.translating import Field, converts, text_part

# Calls whose result is a later item, named like the call with `_output` after it.
_ANSWERED = (
    *("computer_call", "local_shell_call", "shell_call", "apply_patch_call", "clock_call"),
    *("program", "video_metadata_call", "video_read_call"),
)
_ANSWERS = (*(f"{kind}_output" for kind in _ANSWERED), "mcp_approval_response")
# Calls that hold their own result, with the fields that do.
_HOSTED = {
    "web_search_call": ("results",),
    "file_search_call": ("results",),
    "code_interpreter_call": ("outputs",),
    "image_generation_call": ("result", "error"),
    "mcp_call": ("output", "error"),
}
_NOT_FOR_THE_MODEL = (
    *("type", "id", "call_id", "approval_request_id", "container_id", "status", "caller"),
    *("execution", "fingerprint", "created_by"),
)
_REMINDERS = {
    "current_time_reminder": ("The time is now {}.", "current_time"),
    "reasoning_deadline": ("Finish by {}.", "deadline"),
}
_MEDIA = {
    "input_audio": "A recording",
    "input_video": "A video",
    "input_video_reference": "A video",
    "input_file": "A file",
}


def rewritten(request: JsonObject, stand_ins: StandIns) -> JsonObject:
    """Items that are unknown or malformed stay, for the conversion to refuse."""
    if isinstance(request.get("input"), str):
        return request
    rewriter = _Rewriter(stand_ins)
    items = [new for item in Field(request).children("input") for new in rewriter.items(item)]
    return request | {"input": items}


class _Rewriter:
    def __init__(self, stand_ins: StandIns) -> None:
        self._stand_ins = stand_ins
        self._searches = 0

    def items(self, item: Field) -> list[JsonObject]:
        kind, stand_ins = item.get("type", str) or "message", self._stand_ins
        if converts(chat_messages, [item.value]):
            return [item.value]
        match kind:
            case "message" | "agent_message" if isinstance(item.value.get("content"), list):
                shows_images = item.value.get("role") in ("user", None)
                return [item.value | {"content": self._parts(item, "content", shows_images)}]
            case "function_call_output" | "custom_tool_call_output":
                parts = self._parts(item, "output")
                if item.value.get("call_id") is not None:
                    return [item.value | {"output": parts}]
                heading = text_part(f"Output of {item.get('name', str) or 'a tool'}:")
                stand_ins.rewritten.add(kind)
                return [{"role": "user", "content": [heading, *parts]}]
            case "reasoning" if _is_anothers(item):
                stand_ins.left_out.add(kind)
                return [{"type": kind}]
            case "compaction" if _is_anothers(item):
                notice = stand_ins.notice(kind, "The earlier part of this conversation")
                return [{"role": "user", "content": notice}]
            case "mcp_list_tools":
                stand_ins.left_out.add(kind)
                return []
        if new := self._in_other_words(kind, item):
            stand_ins.rewritten.add(kind)
        return new or [item.value]

    def _in_other_words(self, kind: str, item: Field) -> list[JsonObject]:
        if kind in _REMINDERS:
            words, key = _REMINDERS[kind]
            return [{"role": "developer", "content": words.format(item.need(key, str))}]
        if kind in ("tool_search_call", "tool_search_output") and not item.value.get("call_id"):
            self._searches += kind == "tool_search_call"  # The server's own have no call id.
            return [item.value | {"call_id": f"tool_search_{self._searches}"}]
        if kind in (*_ANSWERED, "mcp_approval_request"):
            return [_call(kind, item, ())]
        if kind in _ANSWERS:
            return [self._output(kind, item, _fields(item))]
        if kind in _HOSTED:
            found = {key: value for key, value in _fields(item).items() if key in _HOSTED[kind]}
            return [_call(kind, item, _HOSTED[kind]), self._output(kind, item, found)]
        return []

    def _output(self, kind: str, item: Field, found: JsonObject) -> JsonObject:
        stand_ins, shown = self._stand_ins, found.get("output")
        output: str | list[JsonObject]
        if kind == "computer_call_output":
            screenshot = Field(as_object(shown) | {"type": "input_image"}, f"{item.path}output.")
            output = [self._part(screenshot, True)]
        elif kind == "image_generation_call" and found.get("result"):
            output = stand_ins.notice(kind, "The generated image")
        elif kind == "video_read_call_output" and not isinstance(shown, str):
            output = stand_ins.notice(kind, "The video")
        elif found.keys() in ({"output"}, {"result"}):
            output = stand_ins.spelled(kind, *found.values())
        elif found or kind not in _HOSTED:
            status = {"status": item.value.get("status")}
            output = stand_ins.spelled(kind, status | found)
        else:
            output = stand_ins.notice(kind, "The result")
        return {"type": "function_call_output", "call_id": _call_id(kind, item), "output": output}

    def _parts(self, item: Field, key: str, shows_images: bool = True) -> list[JsonObject]:
        return [self._part(part, shows_images) for part in item.blocks(key)]

    def _part(self, part: Field, shows_images: bool) -> JsonObject:
        kind, stand_ins = part.tag, self._stand_ins
        if kind == "input_image" and not (shows_images and part.get("image_url", str)):
            return text_part(stand_ins.notice(kind, "An image"))
        if kind not in _MEDIA:
            return part.value
        name = part.get("filename", str)
        if (text := _plain_text(part.get("file_data", str))) is None:
            return text_part(stand_ins.notice(kind, _MEDIA[kind], name))
        stand_ins.rewritten.add(kind)
        return text_part(f"{name}\n{text}" if name else text)


def _is_anothers(item: Field) -> bool:
    return is_sealed_elsewhere(item.get("encrypted_content", str))


def _fields(item: Field) -> JsonObject:
    return {k: v for k, v in item.value.items() if v is not None and k not in _NOT_FOR_THE_MODEL}


def _call_id(kind: str, item: Field) -> str:
    if kind == "mcp_approval_response":
        return item.need("approval_request_id", str)
    # Codex sends items back without their ids.
    place = item.path.strip(".").replace(".", "_")
    return item.get("call_id", str) or item.get("id", str) or place


def _call(kind: str, item: Field, result_keys: tuple[str, ...]) -> JsonObject:
    fields = {key: value for key, value in _fields(item).items() if key not in result_keys}
    name, arguments = kind.removesuffix("_call"), arguments_text(fields)
    if kind == "mcp_call":
        name, arguments = item.need("name", str), item.need("arguments", str)
    call = {"type": "function_call", "call_id": _call_id(kind, item)}
    return call | {"name": name, "arguments": arguments}


def _plain_text(url: str) -> str | None:
    is_text = url[:32].lower().startswith(("data:text/", "data:application/json"))
    if is_text and ((data := bytes_in(url, strict=True)) or url.partition(",")[1:] == (",", "")):
        with suppress(ValueError):
            return data.decode()
    return None
