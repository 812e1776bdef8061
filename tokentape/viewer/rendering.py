"""Turning templates into pages in which captured text is only ever text.

Three things hold that: every value is escaped, characters that would act are spelled out, and the
browser is told to run and load nothing but our own files.
"""

import re
from typing import Any
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from starlette.requests import Request
from starlette.responses import HTMLResponse

from tokentape.capture_store.overview import Problem, Topic
from tokentape.model import clock, jsonio
from tokentape.model.names import counted
from tokentape.viewer import badges, problems, text

_TO_TYPE = re.compile(r"((?:tokentape [a-z]+|--[a-z-]+)(?: --[a-z]+)?(?: [A-Z_=\[\]]{3,})?)")
"""Commands and options in advice."""
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


class Addresses:
    """The addresses of pages, wherever the server is mounted."""

    def __init__(self, request: Request) -> None:
        self.home: str = request.scope["root_path"]
        self.server = self.home.rpartition("/")[0]
        self.origin = f"{request.url.scheme}://{request.url.netloc}"

    def trajectory(self, name: str) -> str:
        return f"{self.home}/trajectories/{quote(name, safe='')}"

    def record(self, trajectory: str, name: str) -> str:
        return f"{self.trajectory(trajectory)}/records/{quote(name, safe='')}"

    def exchange(self, name: str) -> str:
        return f"{self.home}/exchanges/{quote(name, safe='')}"

    def group(self, run: str | None, name: str) -> str:
        return f"{self.home}/group?{urlencode(({'run': run} if run else {}) | {'group': name})}"

    def run(self, name: str | None) -> str:
        return f"{self.home}/run{'?' + urlencode({'run': name}) if name else ''}"

    def api(self, kind: str, name: str) -> str:
        return f"{self.server}/api/v1/{kind}/{quote(name, safe='')}"


def render(request: Request, name: str, status: int = 200, **values: Any) -> HTMLResponse:
    values["pause"] = request.app.state.source.controls.pause
    page = _TEMPLATES.get_template(f"{name}.html").render(values, to=Addresses(request), page=name)
    return HTMLResponse(page, status, _HEADERS)


def _shown(value: Any) -> Any:
    return value if isinstance(value, Markup) else text.visible(str(value))


def _advice(problem: Problem | str) -> Markup:
    parts = _TO_TYPE.split(problem if isinstance(problem, str) else problems.advice(problem))
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(p) if n % 2 else escape(p) for n, p in enumerate(parts))


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    finalize=_shown,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.policies["json.dumps_function"] = lambda value, **_: jsonio.dumps_strict(value).decode()
_TEMPLATES.globals |= {
    "Problem": Problem,
    "Topic": Topic,
    "nothing": text.NOTHING,
    "intended_splits": problems.INTENDED_SPLITS,
}
_TEMPLATES.filters |= {
    "advice": _advice,
    "call_badges": badges.call_badges,
    "counted": counted,
    "duration": text.duration,
    "indented": text.indented,
    "iso": clock.to_iso,
    "moment": text.moment,
    "time": clock.from_iso,
    "number": text.number,
    "problem_title": problems.title,
    "share": text.share,
    "state_badges": badges.state_badges,
    "words": text.words,
}
