"""The viewer on what a real engine and a real tokenizer give."""

import anthropic
import pytest
from playwright.sync_api import expect
from tokenizers import Tokenizer

from tests.support import lab
from tests.support.browser import chromium, watched_page

pytestmark = pytest.mark.live


def test_a_messages_tool_conversation_shows_as_messages_and_as_its_exact_tokens(start_tape):
    tape = start_tape(upstream=lab.engine_url("vllm"))
    client = anthropic.Anthropic(base_url=f"{tape.url}/t/seen", api_key="none")
    tools = [{"name": "get_weather", "input_schema": lab.WEATHER["function"]["parameters"]}]
    options = {"model": "tiny-qwen3", "max_tokens": 200, "tools": tools}
    messages = [{"role": "user", "content": "Paris? 🦩 SAY[tool]"}]
    reply = client.messages.create(messages=messages, **options)
    result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "21 C"}
    messages += [{"role": "assistant", "content": reply.content}]
    client.messages.create(messages=[*messages, {"role": "user", "content": [result]}], **options)
    tokenizer = Tokenizer.from_file(str(lab.HOME / "models" / "tiny-qwen3" / "tokenizer.json"))

    with chromium() as browser, watched_page(browser, tape.url) as page:
        page.goto("/ui/trajectories/seen")
        expect(page.locator("article.message")).to_contain_text(
            ["Paris? 🦩", "I need the weather.", "21 C", "It is 21 C in Paris."]
        )
        page.locator("article.message").last.get_by_role("link", name="tokens").click()
        expect(page.locator("#token-list .selected")).to_have_text("<think>")
        expect(page.locator("#token-list .tool_result")).to_contain_text("21 C")
        shown = page.locator("#token-list").text_content()

    ids = tape.records("seen")[-1]["token_ids"]
    assert shown.replace("↵", "").replace("◌", "") == tokenizer.decode(ids, False)
