"""Keys that admit an agent to one trajectory. Being signed, they need no database."""

import base64
import hmac
from dataclasses import dataclass

from tokentape.model import clock, jsonio

PREFIX = b"ttk1."


@dataclass(frozen=True, slots=True)
class Grant:
    trajectory: str
    run: str | None
    group: str | None
    expires_at: int


def sign(grant: Grant, admin_key: str) -> str:
    values = [grant.trajectory, grant.run, grant.group, grant.expires_at]
    claims = PREFIX + _encode(jsonio.dumps(values))
    return (claims + b"." + _signature(claims, admin_key)).decode()


def verify(key: bytes, admin_key: str) -> Grant:
    """Return what a key grants, or raise ValueError saying why it grants nothing."""
    claims, _, signature = key.rpartition(b".")
    if not hmac.compare_digest(signature, _signature(claims, admin_key)):
        raise ValueError("This trajectory key was not issued with this server's admin key.")
    values = jsonio.loads(base64.urlsafe_b64decode(claims.removeprefix(PREFIX) + b"=="))
    grant = Grant(trajectory=values[0], run=values[1], group=values[2], expires_at=values[3])
    if grant.expires_at <= clock.now():
        raise ValueError(f"This trajectory key expired at {clock.to_iso(grant.expires_at)}.")
    return grant


def _signature(claims: bytes, admin_key: str) -> bytes:
    return _encode(hmac.digest(jsonio.text_bytes(admin_key), claims, "sha256"))


def _encode(data: bytes) -> bytes:
    return base64.urlsafe_b64encode(data).rstrip(b"=")
