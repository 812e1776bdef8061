"""Who may call the model routes, and what keeps web pages away from a keyless server."""

import hmac
import ipaddress
from functools import lru_cache
from urllib.parse import urlsplit

from tokentape.model import keys
from tokentape.model.jsonio import text_bytes
from tokentape.model.keys import Grant
from tokentape.proxy.admission.routes import credential
from tokentape.proxy.asgi import RefusalError

# No web page can be served from these names, so none can point one at this machine.
_PRIVATE_SUFFIXES = (".localhost", ".internal", ".local")


class Access:
    def __init__(self, api_key: str | None, admin_key: str | None, *, any_host: bool) -> None:
        self._api_key = api_key and text_bytes(api_key)
        self._admin_key = admin_key
        self._any_host = any_host

    def admit(self, headers: dict[bytes, bytes]) -> Grant | None:
        """Raise RefusalError unless the call may go on. Return its grant if its key is signed."""
        key = credential(headers)
        if self._admin_key and key.startswith(keys.PREFIX):
            try:
                return keys.verify(key, self._admin_key)
            except ValueError as error:
                raise RefusalError(401, "invalid_api_key", str(error)) from error
        sent = (key, headers.get(b"x-api-key", b""))  # Anthropic clients may send both at once.
        if not self._api_key:
            refuse_other_sites(headers, any_host=self._any_host)
        elif not any(hmac.compare_digest(k, self._api_key) for k in sent):
            message = "Send this server's --api-key, or a trajectory key, as the API key."
            raise RefusalError(401, "invalid_api_key", message)
        return None

    def is_ours(self, key: bytes) -> bool:
        """Whether a credential is for Tokentape, and so is not to be sent upstream."""
        return bool(self._api_key) or key.startswith(keys.PREFIX)


def refuse_other_sites(headers: dict[bytes, bytes], *, any_host: bool) -> None:
    """Refuse what a browser sends for a page of another site, also under a rebound DNS name."""
    host = headers.get(b"host", b"").decode("latin-1").lower()
    origin = headers.get(b"origin", b"").decode("latin-1").lower()
    is_page = origin == "null" or origin.startswith(("http:", "https:"))
    if is_page and origin.partition("://")[2] != host:
        raise RefusalError(403, "cross_origin", "Pages of other sites may not use this server.")
    is_foreign = headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site")
    if is_foreign and not origin and headers.get(b"sec-fetch-dest") != b"document":
        raise RefusalError(403, "cross_origin", "Pages of other sites may not embed this server.")
    if not (any_host or _is_private_name(host)):
        message = f"Without keys this server does not answer to the name {host!r}. Use its address."
        raise RefusalError(403, "unknown_host", message)


@lru_cache(maxsize=64)
def _is_private_name(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return (
            "." not in name or name.endswith(_PRIVATE_SUFFIXES) or bool(ipaddress.ip_address(name))
        )
    except ValueError:
        return False
