"""The system's Chromium. A conftest imports these."""

import contextlib
import functools
import shutil

import pytest
from playwright.sync_api import sync_playwright

LAPTOP = {"width": 1366, "height": 768}
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
TIMEOUT_MS = 60_000


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_QUIET, timeout=TIMEOUT_MS)


@contextlib.contextmanager
def opened(browser, path, **options):
    """A page that must load nothing but itself, say nothing on the console and open no dialog."""
    with browser.new_context(**{"viewport": LAPTOP, **options}) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(TIMEOUT_MS)
        for event in ("console", "pageerror", "dialog"):
            page.on(event, functools.partial(_note, faults))
        page.on("request", lambda request: request.url.startswith((path.as_uri(), "data:")) or faults.append(request))
        page.goto(path.as_uri())
        yield page
        assert not faults, faults


def _note(faults, fault):
    faults.append(str(fault))
    if hasattr(fault, "dismiss"):
        fault.dismiss()
