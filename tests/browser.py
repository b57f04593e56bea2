"""Headless Chromium, for what must work in a browser."""

import contextlib
import shutil

import pytest


@contextlib.contextmanager
def browser_page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with (
        playwright.sync_playwright() as driver,
        contextlib.closing(driver.chromium.launch(executable_path=chromium)) as browser,
    ):
        yield browser.new_page()
