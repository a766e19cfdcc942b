"""The router's live page, in Chromium, over a local deployment."""

import asyncio
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright

from e2e.harness.waiting import TIMEOUT_S
from tests.support.deployment import deploy
from tests.support.models import tiny_model
from tests.support.traffic import arguments, one_by_one

MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=TIMEOUT_S * 1000)


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "this test needs chromium or google-chrome on PATH"
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium) as browser,
    ):
        page = browser.new_page()
        page.set_default_timeout(TIMEOUT_S * 1000)
        yield page


def test_the_page_follows_workers_and_requests_and_says_when_it_cannot(page, tmp_path):
    model, errors = tiny_model(tmp_path, small_vocabulary=True), []
    page.on("pageerror", lambda error: errors.append(error))
    with deploy(model, settings={"model.servedName": MARKUP}) as deployment:
        page.goto(deployment.url)
        expect(page.get_by_role("status")).to_have_text("ready")
        expect(page.locator("#model")).to_have_text(MARKUP)
        expect(page.locator("#workers tbody tr")).to_contain_text(["decode", "prefill"])

        requests = [arguments(MARKUP, list(range(3, 53)), max_tokens=7)] * 2
        with ThreadPoolExecutor() as thread:  # Playwright has this thread's event loop.
            thread.submit(asyncio.run, one_by_one(deployment, requests)).result()
        rows = page.locator("#requests tbody tr")
        expect(rows).to_have_count(2)
        cells = rows.first.locator("td").all_inner_texts()
        assert cells[2:7] == ["ok", "handoff always", "50", "48", "7"]
        expect(rows.last.locator(".transfer")).to_have_count(1)
        expect(page.locator("#figures dd").nth(2)).to_contain_text("s /")
        expect(page.locator("#workers .bar .cached").first).to_have_attribute(
            "title", "cached: 3 of 2048 blocks"
        )

        expect(page.locator("#failures")).to_be_hidden()
        page.request.post(f"{deployment.url}/v1/responses", data={"input": MARKUP, "top_p": 2})
        page.request.post(f"{deployment.url}/v1/{MARKUP}")
        expect(page.locator("#failures tbody tr")).to_have_count(2)
        cells = page.locator("#failures tbody td").all_inner_texts()
        assert cells[1:5] == ["/v1/*", "", "not_found", "1"]
        assert cells[6:] == ["/v1/responses", "top_p", "bad_value", "1"]

        os.kill(deployment.workers("prefill")[0]["pid"], signal.SIGSTOP)
        expect(page.get_by_role("status")).to_have_text("degraded")
    expect(page.get_by_role("status")).to_have_text("unreachable")
    assert errors == []
