"""A real Chromium, found on PATH."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.needs import unavailable

_PATIENCE_MS = 90_000  # It only bounds a failing test.
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if path is None:
        unavailable("chromium is not on PATH")
    expect.set_options(timeout=_PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FLAGS)


@contextmanager
def watched_page(browser, url, **options):
    """A watched page in a window of its own."""
    with browser.new_context(base_url=url, **options) as context, _watched(context, url) as page:
        yield page


@contextmanager
def shared_window(browser, url):
    """Yield a function that gives a watched page with nothing stored, since a window costs 1 s."""

    @contextmanager
    def new_tab():
        context.set_offline(False)
        tools.send("Storage.clearDataForOrigin", {"origin": url, "storageTypes": "all"})
        with _watched(context, url) as page:
            yield page

    with browser.new_context(base_url=url) as context:
        tools = context.new_cdp_session(context.new_page())  # This tab keeps the window open.
        yield new_tab


@contextmanager
def _watched(context, url):
    """A page that fails its test on a script error, a dialog or a request to another host."""
    faults = []
    context.set_default_timeout(_PATIENCE_MS)
    with context.new_page() as page:
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request))
        page.on("console", lambda log: "Content Security" in log.text and faults.append(log.text))
        yield page
    assert faults == []
