"""Images in the viewer, in a real Chromium."""

from playwright.sync_api import expect

from tests.images import seeing
from tests.images.seeing import SAID, WIDE, A, shows
from tests.support.browser import watched_page
from tests.support.upstream import Upstream
from tests.support.vocabularies import folder

ADDRESS = "https://example.invalid/a.png"


def widths(pictures):
    loaded = "async (image) => { image.scrollIntoView(); await image.decode(); "
    return [one.evaluate(loaded + "return image.naturalWidth }") for one in pictures.all()]


def test_images_stand_in_the_conversation_and_among_the_tokens(browser, start_tape):
    with Upstream(answer=seeing.answer) as engine:
        tape = start_tape(upstream=engine.url, tokenizer=[str(folder("qwen3.5"))])
        first = shows("Before", A + bytes(5000), "After")
        tape.chat([first], "/g/g/t/t")
        by_address = {"type": "image_url", "image_url": {"url": ADDRESS}}
        tape.chat([first, SAID, shows(WIDE, by_address)], "/g/g/t/t")
    (record,) = tape.records("t")

    with watched_page(browser, tape.url) as page:
        for address in ("/ui/group?group=g", "/ui/trajectories/t"):
            page.goto(address)
            assert widths(page.locator(".message img")) == [128, 224]
        pieces = page.locator(".message").first.locator(".body-text, img")
        assert pieces.all_text_contents() == ["Before", "", "After"]
        expect(page.locator("main")).to_contain_text(ADDRESS)

        page.goto(f"/ui/trajectories/t/records/{record['id']}")
        expect(page.locator(".stretch.image")).to_have_count(3)
        assert widths(page.locator(".stretch.image img")) == [128, 224]

        page.goto(f"/ui/exchanges/{record['generations'][0]['exchange_id']}")
        expect(page.locator("main")).to_contain_text("more, in the raw JSON")
