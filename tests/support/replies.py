"""Reading a Chat reply as an agent would."""

from tests.support.recordings import chunks_of
from tokentape.protocols.chat import ChatAssembler


def whole(reply):
    """Return the response of a reply, streamed or not."""
    if reply.is_error or not reply.headers["content-type"].startswith("text/event-stream"):
        return reply.json()
    assembler = ChatAssembler({})
    for chunk in chunks_of(reply.content):
        assembler.add(chunk)
    return assembler.response()


def message_of(response, index=0):
    choice = response["choices"][index]
    message = choice["message"]
    calls = [call["function"] for call in message.get("tool_calls") or []]
    return {
        "reasoning": message.get("reasoning") or message.get("reasoning_content") or "",
        "content": message["content"] or "",
        "calls": [(call["name"], call["arguments"]) for call in calls],
        "finish": choice["finish_reason"],
    }
