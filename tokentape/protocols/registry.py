"""The protocols that are captured."""

from tokentape.protocols.chat import CHAT
from tokentape.protocols.completions import COMPLETIONS
from tokentape.protocols.messages import MESSAGES
from tokentape.protocols.responses import RESPONSES

WIRES = (CHAT, COMPLETIONS, MESSAGES, RESPONSES)
