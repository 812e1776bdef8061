"""Why a request could not go on from the ids of its last reply."""

from enum import StrEnum

NOTE = "preserve_history"
"""The topic under which an exchange's notes say what happened."""


class Miss(StrEnum):
    FIRST_TURN = "first_turn"
    NO_MATCH = "no_match"
    AMBIGUOUS = "ambiguous"
    REPLY_EDITED = "reply_edited"
    UNFINISHED_TURN = "unfinished_turn"
    HISTORY_REMOVED = "history_removed"
    MEDIA = "media"
    UNSUPPORTED_REQUEST = "unsupported_request"
    CONTEXT_FULL = "context_full"
    REFUSED = "refused"
    ENGINE_UNSUPPORTED = "engine_unsupported"
    IDS_IGNORED = "ids_ignored"
    PROBE_FAILED = "probe_failed"
    NO_TOKENIZER = "no_tokenizer"
    TEMPLATE_MISMATCH = "template_mismatch"
    NO_SEAM = "no_seam"
    STORE_UNAVAILABLE = "store_unavailable"
    FAULT = "fault"


class MissError(Exception):
    def __init__(self, miss: Miss, detail: str = "") -> None:
        super().__init__(miss, detail)
        self.miss = miss
        self.detail = detail
