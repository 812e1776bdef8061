"""Guards REST, the viewer and the metrics with the admin key."""

import base64
import hmac
from contextlib import suppress

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from tokentape.api.responses import error_response
from tokentape.model.jsonio import text_bytes
from tokentape.proxy.admission.access import refuse_other_sites
from tokentape.proxy.admission.routes import credential
from tokentape.proxy.asgi import RefusalError

_OPEN_TO_ALL = ("/healthz", "/readyz")
# A browser then asks for the key, as the password of any user name.
_CHALLENGE = {"www-authenticate": 'Basic realm="Tokentape admin key", charset="UTF-8"'}
_FOR_PROGRAMS = "Send this server's --admin-key as a Bearer key."
_FOR_PEOPLE = (
    "This Tokentape server needs its admin key.\n\n"
    "Reload the page. When the browser asks, give any user name, and the --admin-key as the "
    "password. The agents' --api-key does not open the viewer.\n"
)


class Guard:
    def __init__(self, app: ASGIApp, admin_key: str | None, *, any_host: bool) -> None:
        self._app = app
        self._key = admin_key and text_bytes(admin_key)
        self._any_host = any_host or bool(admin_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] == "http" and path not in _OPEN_TO_ALL:
            app = self._refusal(dict(scope["headers"])) or app
        await app(scope, receive, send)

    def _refusal(self, headers: dict[bytes, bytes]) -> ASGIApp | None:
        try:
            # With a key too, since a browser sends a remembered password for any site's page.
            refuse_other_sites(headers, any_host=self._any_host)
        except RefusalError as refusal:
            return _refuse(headers, refusal.status, refusal.message)
        if self._key and not hmac.compare_digest(_presented(headers), self._key):
            message = _FOR_PEOPLE if _wants_a_page(headers) else _FOR_PROGRAMS
            return _refuse(headers, 401, message, _CHALLENGE)
        return None


def _wants_a_page(headers: dict[bytes, bytes]) -> bool:
    return headers.get(b"accept", b"").startswith(b"text/html")


def _refuse(
    headers: dict[bytes, bytes], status: int, message: str, sent: dict[str, str] | None = None
) -> ASGIApp:
    """A person gets plain text, since the viewer's styles are behind the key too."""
    if _wants_a_page(headers):
        return PlainTextResponse(message, status, sent)
    return error_response(status, message, sent)


def _presented(headers: dict[bytes, bytes]) -> bytes:
    scheme, _, value = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return credential(headers)
