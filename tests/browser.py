"""A real browser, which asks no host but this machine for anything."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def browser_page(**options):
    with sync_playwright() as driver:
        program = os.environ.get("CHROMIUM") or shutil.which("chromium")
        assert program, "this test needs chromium on the PATH, or its path in CHROMIUM"
        only_loopback = ["--host-resolver-rules=MAP * ^NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        yield driver.chromium.launch(executable_path=program, args=only_loopback).new_page(**options)
