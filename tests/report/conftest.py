import shlex
import shutil
from functools import cache

import pytest

from support.browser import chromium

LOCAL = ("file:", "blob:", "data:")
SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 800}},
    "phone": {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True},
}


@pytest.fixture(scope="module")
def tabs():
    """One page of each kind for a module, since opening a window takes Chromium longer than drawing a report."""
    with chromium() as browser:
        problems = []

        @cache
        def tab(screen):
            page = browser.new_page(**SCREENS[screen])
            page.on("pageerror", problems.append)
            page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
            page.on("request", lambda request: request.url.startswith(LOCAL) or problems.append(request))
            return page

        yield tab, problems


@pytest.fixture
def open_report(tmp_path, monkeypatch, tabs, tmp_path_factory):
    """Run `lexp report` in the test's folder, and open its page."""
    from lexp.cli.main import dispatch

    monkeypatch.chdir(tmp_path)
    (tab, problems), used = tabs, {}
    problems.clear()

    def opened(options="", screen="desktop"):
        assert dispatch(["report", *shlex.split(options)]) == 0
        # At one address, Chromium compiles Plotly only once.
        shown = shutil.copy(tmp_path / "report.html", tmp_path_factory.getbasetemp() / "shown.html")
        page = used[screen] = tab(screen)
        page.goto(shown.as_uri())
        return page

    yield opened
    for screen, page in used.items():
        page.goto("about:blank")  # Also receives the events that are still on their way.
        page.set_viewport_size(SCREENS[screen]["viewport"])
        page.emulate_media(color_scheme="light")
    assert problems == []
