"""Why a record's tokens could not be attributed, and what to do about it."""

from enum import StrEnum


class AttributionFailure(StrEnum):
    NO_TOKENIZER = "no_tokenizer"
    NO_CHAT_TEMPLATE = "no_chat_template"
    TOKEN_IDS_MISSING = "token_ids_missing"
    RAW_COMPLETIONS = "raw_completions"
    UNSUPPORTED_CONTENT = "unsupported_content"
    TEMPLATE_ERROR = "template_error"
    PROMPT_MISMATCH = "prompt_mismatch"
    LABELS_UNPROVED = "labels_unproved"
    AMBIGUOUS_BOUNDARY = "ambiguous_boundary"
    IMAGES_UNPROVED = "images_unproved"
    EDITED = "edited"
    INTERNAL_ERROR = "internal_error"


ADVICE = {
    AttributionFailure.NO_TOKENIZER: "The model's tokenizer could not be loaded. Pass --tokenizer "
    "[MODEL=]NAME_OR_PATH, and the records are completed.",
    AttributionFailure.NO_CHAT_TEMPLATE: "The tokenizer has no chat template. Pass the engine's "
    "with --chat-template, then run tokentape rebuild.",
    AttributionFailure.TOKEN_IDS_MISSING: "The upstream reported no token ids, so there is nothing "
    "to check the rendering against. Run tokentape doctor.",
    AttributionFailure.RAW_COMPLETIONS: "A Completions prompt has no messages to attribute tokens "
    "to. Use a chat protocol.",
    AttributionFailure.UNSUPPORTED_CONTENT: "The request holds something "
    "that cannot be rendered, such as audio, or an image that no engine has turned into tokens.",
    AttributionFailure.TEMPLATE_ERROR: "The chat template rejected the conversation. Pass the "
    "engine's with --chat-template, then run tokentape rebuild.",
    AttributionFailure.PROMPT_MISMATCH: "The rendered prompt is not the one that the engine "
    "served. Pass the engine's --tokenizer, --chat-template and --chat-template-kwargs, then run "
    "tokentape rebuild.",
    AttributionFailure.LABELS_UNPROVED: "The chat template reshapes message text, or branches on "
    "it, in a way that cannot be traced.",
    AttributionFailure.AMBIGUOUS_BOUNDARY: "The chat template does not show where an assistant "
    "turn begins or ends.",
    AttributionFailure.IMAGES_UNPROVED: "The served ids do not show one expanded placeholder for "
    "each image. A message may spell the placeholder, or the template may skip an image.",
    AttributionFailure.EDITED: "The history was edited, so no engine has served its prompt.",
    AttributionFailure.INTERNAL_ERROR: "Labelling failed on a fault in Tokentape, which the log "
    "shows. The ids and losses are not affected. Run tokentape rebuild to try again.",
}


class AttributionError(ValueError):
    def __init__(self, failure: AttributionFailure, detail: str = "") -> None:
        super().__init__(failure, detail)
        self.failure = failure
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.detail} {ADVICE[self.failure]}".lstrip()
