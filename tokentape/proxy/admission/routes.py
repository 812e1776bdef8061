"""Which paths the proxy serves, and what a path or header says about a call's trajectory."""

import hashlib
import re
from dataclasses import dataclass
from urllib.parse import unquote, unquote_to_bytes

from tokentape.model.exchange import GroupedBy
from tokentape.model.keys import Grant
from tokentape.model.names import check_name
from tokentape.proxy.asgi import RefusalError

_BASE_URL = re.compile(
    rb"(?:/r/(?P<run>[^/]*))?(?:/g/(?P<group>[^/]*))?(?:/t/(?P<trajectory>[^/]*))?(?P<rest>.*)",
    re.DOTALL,
)
KEY_HEADERS = (b"authorization", b"x-api-key", b"api-key")
NAME_HEADERS = {
    "run": b"x-trajectory-run",
    "group": b"x-trajectory-group",
    "trajectory": b"x-trajectory-id",
}

# An allow-list, since the engines keep admin routes under /v1 too, and some act on GET.
_PASSED_THROUGH = {
    "GET": re.compile(r"/health|/version|/v1/models(/[\w@:+-][\w@:+.-]*)*"),
    "POST": re.compile(
        r"(/v1)?/(tokenize|detokenize|rerank|score|classify|pooling)"
        r"|/v1/(embeddings|moderations|audio/(speech|transcriptions|translations))"
    ),
}


@dataclass(slots=True)
class Identity:
    """What a call says about itself."""

    run: str | None = None
    group: str | None = None
    trajectory: str | None = None
    grouped_by: GroupedBy | None = None
    thread: str | None = None
    purpose: str | None = None
    caller: str = ""


def split_path(raw_path: bytes) -> tuple[dict[str, bytes], str]:
    """Return the names in the base URL, and the path that the engine would have been asked for."""
    found = _BASE_URL.fullmatch(raw_path)
    assert found is not None
    names = {kind: name for kind, name in found.groupdict().items() if name is not None}
    return names, unquote(names.pop("rest").decode("latin-1"))


def is_passed_through(method: str, path: str) -> bool:
    return method in _PASSED_THROUGH and bool(_PASSED_THROUGH[method].fullmatch(path))


def identify(
    in_url: dict[str, bytes], headers: dict[bytes, bytes], grant: Grant | None
) -> Identity:
    identity = Identity()
    for kind, header in NAME_HEADERS.items():
        spelled = in_url.get(kind, headers.get(header) or None)
        if spelled is not None:
            setattr(identity, kind, _name(kind, spelled))
    if identity.trajectory is not None:
        identity.grouped_by = GroupedBy.URL if "trajectory" in in_url else GroupedBy.HEADER
    if grant:
        _confine(identity, grant)
    # A trajectory may get a new key when the old one runs out.
    if secret := (grant.trajectory.encode() if grant else credential(headers)):
        person = b"grant" if grant else b"caller"
        identity.caller = hashlib.blake2b(secret, digest_size=12, person=person).hexdigest()
    return identity


def credential(headers: dict[bytes, bytes]) -> bytes:
    bearer = headers.get(b"authorization", b"").rpartition(b" ")[2]
    return bearer or headers.get(b"x-api-key") or headers.get(b"api-key") or b""


def _confine(identity: Identity, grant: Grant) -> None:
    for kind in NAME_HEADERS:
        named, granted = getattr(identity, kind), getattr(grant, kind)
        if named not in (None, granted):
            message = f"This key is not for the {kind} {named!r}."
            raise RefusalError(403, "wrong_trajectory", message)
        setattr(identity, kind, granted)
    identity.grouped_by = identity.grouped_by or GroupedBy.KEY


def _name(kind: str, spelled: bytes) -> str:
    try:
        return check_name(kind, unquote_to_bytes(spelled).decode())
    except ValueError as error:
        raise RefusalError(400, "invalid_name", f"Invalid {kind} name: {error}.") from error
