"""Why a trajectory has more than one record."""

from dataclasses import dataclass
from enum import StrEnum

from tokentape.model.jsonio import JsonObject


class SplitKind(StrEnum):
    CHOICE = "choice"
    RETRY = "retry"
    BRANCH = "branch"
    MODEL_CHANGED = "model_changed"
    NEW_CONVERSATION = "new_conversation"
    TOOLS_CHANGED = "tools_changed"
    SYSTEM_CHANGED = "system_changed"
    TEMPLATE_CHANGED = "template_changed"
    CONTEXT_EDITED = "context_edited"
    REPLY_EDITED = "reply_edited"
    REASONING_DROPPED = "reasoning_dropped"
    ARGUMENTS_REWRITTEN = "arguments_rewritten"
    STOP_STRING = "stop_string"
    REPLY_RETOKENIZED = "reply_retokenized"
    PROMPT_RERENDERED = "prompt_rerendered"
    TOKEN_IDS_MISSING = "token_ids_missing"
    IMAGES_DROPPED = "images_dropped"
    IMAGES_CHANGED = "images_changed"


class Remedy(StrEnum):
    """What the server's options can do about one split. The values are stored."""

    PRESERVE_HISTORY = "preserve"
    RESTORE_TOOL_CALLS = "restore"
    PRESERVE_AND_RESTORE = "preserve_and_restore"
    READ_THE_NOTE = "note"
    PRESERVE_OVER_TOKENS = "preserve_over_tokens"


_REMEDIES = {
    None: "",
    Remedy.PRESERVE_HISTORY: " Serving with --preserve-history avoids this split.",
    Remedy.RESTORE_TOOL_CALLS: " Serving with --restore-tool-calls avoids this split.",
    Remedy.PRESERVE_AND_RESTORE: " Serving with --preserve-history and --restore-tool-calls "
    "avoids this split.",
    Remedy.READ_THE_NOTE: " The call's notes say why its history could not be preserved.",
    Remedy.PRESERVE_OVER_TOKENS: " Serving with --preserve-history and --token-route avoids this "
    "split.",
}
ADVICE = {
    SplitKind.CHOICE: "One call had several choices. Each is a record; nothing needs to change.",
    SplitKind.RETRY: "The same prompt was sent again. If the agent timed out, raise its timeout.",
    SplitKind.BRANCH: "The agent went on from an earlier turn in a second way. The shared turns "
    "are trained once.",
    SplitKind.MODEL_CHANGED: "The call went to another model. A record holds one model's tokens.",
    SplitKind.NEW_CONVERSATION: "The call shares no turn with an earlier one, as with a sub-agent.",
    SplitKind.TOOLS_CHANGED: "The tool definitions changed. Send the same tools, in the same "
    "order, on every turn.",
    SplitKind.SYSTEM_CHANGED: "The system text changed. Move what varies, such as the time, into "
    "the newest message.",
    SplitKind.TEMPLATE_CHANGED: "The chat template or its arguments changed. Keep them the same "
    "on every turn.",
    SplitKind.CONTEXT_EDITED: "Earlier messages were edited, cut or summarized. Only append to "
    "keep one record.",
    SplitKind.REPLY_EDITED: "The agent changed the model's reply before sending it back. Send it "
    "back as it came.",
    SplitKind.REASONING_DROPPED: "The agent or the chat template dropped earlier reasoning. "
    "Send it back, to a template that keeps it.",
    SplitKind.ARGUMENTS_REWRITTEN: "The agent rewrote a tool call's arguments. Send back the "
    "string that the model wrote.",
    SplitKind.STOP_STRING: "The reply ended at a stop string, which was sampled but not sent "
    "back. Stop on a token instead.",
    SplitKind.REPLY_RETOKENIZED: "The reply came back unchanged, but the template or tokenizer "
    "spelled it with other ids than were sampled.",
    SplitKind.PROMPT_RERENDERED: "The messages only grew, but the template wrote earlier ones "
    "differently. Use a template whose output only grows.",
    SplitKind.TOKEN_IDS_MISSING: "A call has no ids, so nothing proves that it and its neighbour "
    "are one sequence. Run tokentape doctor.",
    SplitKind.IMAGES_DROPPED: "The agent dropped earlier images, such as old screenshots. Keep "
    "them all for one record, or drop them in larger steps for fewer.",
    SplitKind.IMAGES_CHANGED: "An earlier image or its processor settings changed, so the model "
    "saw other pixels there. Send each new image in a new message.",
}


@dataclass(frozen=True, slots=True)
class SplitReason:
    """This record equals the record `record_id` before position `token`, and differs from there."""

    kind: SplitKind
    token: int
    record_id: str
    remedy: Remedy | None = None

    @property
    def advice(self) -> str:
        return ADVICE[self.kind] + _REMEDIES[self.remedy]

    @classmethod
    def from_json(cls, dumped: JsonObject) -> "SplitReason":
        named = (r for r in Remedy if str(dumped.get("advice")).endswith(_REMEDIES[r]))
        return cls(
            SplitKind(dumped["kind"]), dumped["token"], dumped["record_id"], next(named, None)
        )

    def to_json(self) -> JsonObject:
        return {
            "kind": self.kind,
            "token": self.token,
            "record_id": self.record_id,
            "advice": self.advice,
        }
