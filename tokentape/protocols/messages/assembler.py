"""Rebuilding a Messages stream into its message."""

from collections import defaultdict

from tokentape.model.jsonio import JsonObject, as_object, without_nulls
from tokentape.protocols.choices import error_message
from tokentape.protocols.messages.translation import tool_input

_APPENDED = ("token_ids", "logprobs")


class MessagesAssembler:
    """A stream that was cut has a null `stop_reason`. One that ended without a reason has none."""

    def __init__(self) -> None:
        self.finished = False
        self.error: str | None = None
        self._message: JsonObject = {"type": "message", "role": "assistant"}
        self._blocks: dict[int, JsonObject] = {}
        self._pieces: dict[int, dict[str, list[str]]] = {}

    def add(self, event: JsonObject) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._extend(event["index"], event["delta"])
            case "content_block_start":
                self._blocks[event["index"]] = dict(event["content_block"])
                self._pieces[event["index"]] = defaultdict(list)
            case "message_start":
                self._merge(event["message"])
                self._merge({key: value for key, value in event.items() if key != "message"})
            case "message_delta":
                self._merge(as_object(event.get("delta")))
                self._merge({key: value for key, value in event.items() if key != "delta"})
                self.finished = self.finished or bool(self._message.get("stop_reason"))
            case "message_stop":
                self.finished = True
            case _ if message := error_message(event):
                self.error = self.error or message
                self._message.setdefault("error", event.get("error"))

    def response(self) -> JsonObject:
        content = [self._whole(index) for index in sorted(self._blocks)]
        message = self._message | {"content": self._message.get("content", []) + content}
        return message if self.finished and not self.error else message | {"stop_reason": None}

    def _merge(self, fields: JsonObject) -> None:
        message = self._message
        for key, value in fields.items():
            held = message.get(key)
            if value is None or key == "type":
                continue
            if key == "usage":
                counts = without_nulls(value)
                message[key] = as_object(held) | counts
            elif key in _APPENDED and isinstance(held, list) and isinstance(value, list):
                held += value
            else:
                message[key] = list(value) if isinstance(value, list) else value

    def _extend(self, index: int, delta: JsonObject) -> None:
        block = self._blocks[index]
        for key, value in delta.items():
            if key == "citation":
                block["citations"] = [*(block.get("citations") or ()), value]
            elif key == "signature":
                block[key] = value
            elif key != "type" and isinstance(value, str):
                self._pieces[index][key].append(value)

    def _whole(self, index: int) -> JsonObject:
        block = dict(self._blocks[index])
        for key, pieces in self._pieces[index].items():
            text = "".join(pieces)
            if key != "partial_json":
                block[key] = f"{block.get(key) or ''}{text}"
            elif text:
                block["input"] = tool_input(text)
        return block
