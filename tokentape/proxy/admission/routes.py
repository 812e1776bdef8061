"""Which paths the proxy serves, and what a path or header says about a call's trajectory."""

import hashlib
import re
from typing import NamedTuple
from urllib.parse import unquote, unquote_to_bytes

from tokentape.model.exchange import GroupedBy
from tokentape.model.jsonio import without_nulls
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


class Identity(NamedTuple):
    """What a call says about itself."""

    run: str | None = None
    group: str | None = None
    trajectory: str | None = None
    grouped_by: GroupedBy | None = None
    thread: str | None = None
    purpose: str | None = None
    caller: str = ""

    def or_in(self, trajectory: str | None, grouped_by: GroupedBy) -> "Identity":
        """Take this trajectory, unless an earlier rule has named one."""
        if self.trajectory is not None or trajectory is None:
            return self
        return self._replace(trajectory=trajectory, grouped_by=grouped_by)


def split_path(raw_path: bytes) -> tuple[dict[str, bytes], str]:
    """Return the names in the base URL, and the path that the engine would have been asked for."""
    found = _BASE_URL.fullmatch(raw_path)
    assert found is not None
    names = without_nulls(found.groupdict())
    return names, unquote(names.pop("rest").decode("latin-1"))


def is_passed_through(method: str, path: str) -> bool:
    return method in _PASSED_THROUGH and bool(_PASSED_THROUGH[method].fullmatch(path))


def identify(
    in_url: dict[str, bytes], headers: dict[bytes, bytes], grant: Grant | None, run: str | None
) -> Identity:
    """`run` is that of a call which names none."""
    spelled = {kind: in_url.get(kind, headers.get(h) or None) for kind, h in NAME_HEADERS.items()}
    names = {kind: _name(kind, text) for kind, text in spelled.items() if text is not None}
    grouped_by = None
    if "trajectory" in names:
        grouped_by = GroupedBy.URL if "trajectory" in in_url else GroupedBy.HEADER
    if grant:
        for kind, named in names.items():
            if named != getattr(grant, kind):
                message = f"This key is not for the {kind} {named!r}."
                raise RefusalError(403, "wrong_trajectory", message)
        names = {kind: getattr(grant, kind) for kind in NAME_HEADERS}
        grouped_by = grouped_by or GroupedBy.KEY
    caller = ""
    # A trajectory may get a new key when the old one runs out.
    if secret := (grant.trajectory.encode() if grant else credential(headers)):
        person = b"grant" if grant else b"caller"
        caller = hashlib.blake2b(secret, digest_size=12, person=person).hexdigest()
    run, group, trajectory = names.get("run") or run, names.get("group"), names.get("trajectory")
    return Identity(run, group, trajectory, grouped_by, caller=caller)


def credential(headers: dict[bytes, bytes]) -> bytes:
    bearer = headers.get(b"authorization", b"").rpartition(b" ")[2]
    return bearer or headers.get(b"x-api-key") or headers.get(b"api-key") or b""


def _name(kind: str, spelled: bytes) -> str:
    try:
        return check_name(kind, unquote_to_bytes(spelled).decode())
    except ValueError as error:
        raise RefusalError(400, "invalid_name", f"Invalid {kind} name: {error}.") from error
