"""The server's page, in a real Chromium."""

import pytest
from playwright.sync_api import expect

from benchmarks.review_browser import CHROMIUM, chromium
from rcd_runtime.server import answering
from tests.runtime.brightness import Brightness, png
from tests.runtime.server.test_server import running

MARKUP = "<i>a</i> & 鳥"


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_the_page_asks_for_the_token_and_shows_each_answer_as_text(monkeypatch):
    monkeypatch.setattr(answering, "load", lambda *_: Brightness(classes=(MARKUP, "green", "blue")))
    photos = {"<b>.png": png(200), "dark.png": png(0, 9), "bad.png": b"no"}
    with running("m", token="secret") as client, chromium() as browser:
        page = browser.new_page()
        page.goto(client.server.address)
        page.get_by_label("Token").fill("secret")
        page.get_by_role("button", name="Use it").click()
        expect(page.locator("#classes")).to_have_text(f"{MARKUP}, green, blue", timeout=30_000)
        files = [{"name": name, "mimeType": "image/png", "buffer": contents} for name, contents in photos.items()]
        page.set_input_files("#files", files)
        expect(page.locator("article h2")).to_have_text([MARKUP, "Unknown", "No answer"], timeout=30_000)
        assert page.locator("article .name").all_inner_texts() == list(photos)
        _, dark, bad = page.locator("article .why").all_inner_texts()
    assert dark == "The closest class is green."
    assert "not an image" in bad
