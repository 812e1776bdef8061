"""The sections of an exchange that repeat nothing, as one blob, and the primers that they give.

A reply stands in `head`, again in the response, and once more in the next request. So `head` primes
the patches of those, and the reply's ids prime that of the next prompt.
"""

import numpy as np

from tokentape.capture_store.encoding.sections import (
    Sections,
    compress_parts,
    decompress,
    pack,
    unpack,
)
from tokentape.model.exchange import ARRAY_TYPES

# Stored data is compressed against these, so neither may ever change.
_HEAD = (
    b'{"id":"ex_","trajectory_id":"traj_","protocol":"chat","model":"","status":"complete",'
    b'"http_status":200,"started_at":1,"ended_at":1,"first_byte_at":1,"streamed":true,'
    b'"response_id":"chatcmpl-","error":null,"grouped_by":"reply","grouping_tie":false,'
    b'"parent_id":"ex_","thread":null,"purpose":null,"translated":false,"overrides":{'
    b'"stream_options":{"include_usage":true},"return_weight_versions":true,'
    b'"return_token_ids":true,"logprobs":true},"sampling":{"max_tokens":1,"temperature":1},'
    b'"engine":"vllm","base_model":null,"logprobs_mode":"unknown","notes":{},"generations":[{'
    b'"index":0,"finish_reason":"stop","stop_reason":null,"stop_tokens":1,"evidence_problem":null,'
    b'"message":{"role":"assistant","content":"","reasoning":"","tool_calls":[{"id":"",'
    b'"type":"function","function":{"name":"","arguments":""}}]},"prompt_index":0,'
    b'"weight_versions":null,"pieces":null,"prompt_token_ids":[0,],"token_ids":[0,],'
    b'"logprobs":[0,]}]}'
)
_RESPONSE = (
    b'{"id":"chatcmpl-","object":"chat.completion","created":1,"model":"","choices":[{"index":0,'
    b'"finish_reason":"stop","message":{"role":"assistant","content":""},"logprobs":null,'
    b'"token_ids":null,"stop_reason":null}],"prompt_token_ids":null,"prompt_text":null,'
    b'"usage":{"prompt_tokens":,"total_tokens":,"completion_tokens":}}'
)
# A name with this ending holds an array's first bytes, then its second bytes, and so on. The high
# ones are much alike, and in logprobs that were 32 bits wide the low ones are zero.
_IN_PLANES = "/"
_WIDTHS = {name: np.dtype(dtype).itemsize for name, dtype in ARRAY_TYPES.items()}


def encode_own(sections: Sections) -> bytes:
    parts = []
    for name, data in sections.items():
        if name in _WIDTHS:
            planes = np.frombuffer(data, np.uint8).reshape(-1, _WIDTHS[name]).T
            name, data = name + _IN_PLANES, planes.tobytes()
        parts.append(pack({name: data}))
    return compress_parts(parts, _HEAD)


def decode_own(blob: bytes) -> Sections:
    """Up to schema 0003 a blob had neither a primer nor planes, and it reads the same way."""
    sections = {}
    for stored, data in unpack(decompress(blob, _HEAD)).items():
        if (name := stored.removesuffix(_IN_PLANES)) != stored:
            data = np.frombuffer(data, np.uint8).reshape(_WIDTHS[name], -1).T.tobytes()
        sections[name] = data
    return sections


def is_primed_by_base(name: str) -> bool:
    return name != "response_body"


def primer_of(name: str, own: Sections) -> bytes:
    """Return what a section's patch is likely to repeat. This is part of the stored format."""
    match name:
        case "response_body":
            return _RESPONSE + own["head"]
        case "request_body" | "chat_body":
            return own["head"].partition(b'"generations":[')[2]
        case "prompt_token_ids":
            return own.get("token_ids", b"")
    return b""
