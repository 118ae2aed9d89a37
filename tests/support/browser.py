"""Headless Chromium, which can reach nothing beyond loopback, and helpers to read the report in it."""

import shutil
from contextlib import contextmanager

import pytest

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if found is None:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=[*_OFFLINE, "--disable-gpu"])


def plotted(page, plot, pick):
    return page.evaluate(f"(() => {{ const plot = document.getElementById('{plot}'); return {pick}; }})()")


def first_column(page):
    return page.locator("#table .row td:first-child > :first-child").all_inner_texts()


def swipe_up(page, x, y, distance=200):
    """Drag a finger, as Playwright's own touchscreen cannot."""
    session = page.context.new_cdp_session(page)
    moves = [("touchMove", [{"x": x, "y": y - distance * n / 8}]) for n in range(1, 9)]
    for kind, points in [("touchStart", [{"x": x, "y": y}]), *moves, ("touchEnd", [])]:
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    session.detach()
