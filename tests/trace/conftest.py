import shutil

import pytest


@pytest.fixture(scope="module")
def browser(traces):
    """A module makes its `traces` first, since Playwright keeps an event loop running on this thread."""
    from playwright.sync_api import sync_playwright  # not every test of this folder needs it

    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser
        browser.close()
