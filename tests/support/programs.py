"""Programs that some tests need beside Python."""

import os
import shutil
from contextlib import contextmanager
from importlib.util import find_spec

import pytest


def require(found, what):
    """CI installs everything, so there a missing program is a failure."""
    if not found:
        (pytest.fail if os.environ.get("ORCH_TEST_EVERYTHING") else pytest.skip)(f"needs {what}")


@contextmanager
def browser_page(**options):
    """Headless Chromium, which can resolve no name, and so reaches nothing beyond loopback."""
    require(find_spec("playwright") and (program := shutil.which("chromium")), "chromium on the PATH, and playwright")
    from playwright.sync_api import sync_playwright

    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=[*flags, "--no-proxy-server"])
        yield browser.new_page(viewport={"width": 1500, "height": 700}, **options)
