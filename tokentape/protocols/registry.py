"""The protocols that are captured."""

from tokentape.protocols.chat import CHAT
from tokentape.protocols.completions import COMPLETIONS

WIRES = (CHAT, COMPLETIONS)
