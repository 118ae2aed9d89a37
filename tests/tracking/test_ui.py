"""`lexp ui`, in a real browser."""

import os
import re
import signal

import pytest

from support.browser import chromium
from support.ports import free_port, is_listening
from support.project import wait_until


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_printed_link_shows_the_runs_with_their_metrics(project):
    project.succeed("-m model=tiny steps=2 data.eval_size=2 batch=1,2 name=mine")
    project.succeed("-m model=tiny steps=2 data.eval_size=2 batch=2,4 name=mine")
    with chromium() as browser:
        port = free_port()
        server = project.spawn(f"ui --port {port}")
        try:
            link = next(found[1] for line in server.stdout if (found := re.match(r"  mine: (.*)", line)))
            title, of_sweep = next(server.stdout), next(server.stdout).strip()
            assert "batch=2,4" in title
            wait_until(lambda: is_listening(port))
            page = browser.new_page(viewport={"width": 2400, "height": 900})
            page.goto(link)
            page.get_by_text("3 matching runs").wait_for(timeout=120_000)
            page.get_by_text("tokens_per_sec").first.wait_for()
            assert str(project.cell("batch=2").metrics["memory_peak_bytes"]) in page.inner_text("body")
            page = browser.new_page(viewport={"width": 2400, "height": 900})
            page.goto(of_sweep)
            page.get_by_text("tokens_per_sec").first.wait_for(timeout=120_000)
            page.get_by_text("2 matching runs").wait_for()
            assert "batch=1" not in page.inner_text("body")
        finally:
            os.killpg(server.pid, signal.SIGKILL)
            server.communicate()
