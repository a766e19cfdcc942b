"""The live page of a router that has API keys, in a real browser."""

import shutil

from playwright.async_api import async_playwright, expect

from disagg_api.spec_file import parse_spec
from disagg_router.text.tokenizer import Tokenizer
from e2e.harness.waiting import TIMEOUT_S
from tests.router.scripted import ScriptedWorker
from tests.support.models import tiny_model
from tests.support.routers import listening, running_router

TIMEOUT_MS = TIMEOUT_S * 1000


async def test_the_page_asks_for_a_key_and_then_shows_the_workers(tmp_path):
    (tmp_path / "keys").write_text("sk-one")
    settings = ["prefill.replicas=0", f"security.apiKeys.path={tmp_path}/keys"]
    spec = parse_spec({"model": {"name": "m"}}, settings)
    tokenizer = Tokenizer(tiny_model(tmp_path / "model", small_vocabulary=True))
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    async with (
        listening(ScriptedWorker()) as worker,
        running_router(spec, tokenizer, [worker]) as router,
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=chromium) as browser,
    ):
        page = await browser.new_page()
        page.set_default_timeout(TIMEOUT_MS)
        await page.goto(router.url)
        await expect(page.locator("#detail")).to_contain_text("API keys", timeout=TIMEOUT_MS)
        await page.get_by_label("API key").fill("sk-one")
        await expect(page.locator("#workers")).to_contain_text(worker.address, timeout=TIMEOUT_MS)
