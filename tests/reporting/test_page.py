"""Opens report.html in headless Chromium and looks at what the browser made of it."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from parallelx.reporting.compare import publish
from tests.reporting.samples import MARKUP, make_result, save_all

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")

# The page allows no scripts, so it is inspected from a frame around it.
PROBE = """<iframe src="report.html" width="1200" height="800"></iframe><pre id="found"></pre><script>
onload = () => {
  const frame = document.querySelector("iframe"), page = frame.contentDocument;
  const all = selector => [...page.querySelectorAll(selector)];
  const overflows = width => {
    frame.width = width;
    return page.documentElement.scrollWidth > page.documentElement.clientWidth;
  };
  found.textContent = JSON.stringify({
    title: page.title,
    sections: all("section").map(section => section.id),
    winners: all(".winner").map(winner => winner.innerText),
    texts: all("pre").map(block => block.textContent),
    active: all("script, img, link, iframe, [src], [onerror]").length,
    dead_links: all("a").filter(link => !page.getElementById(link.getAttribute("href").slice(1))).length,
    charts: all("svg").map(chart => chart.getBoundingClientRect().height),
    layers_over_limit: all("circle.over").length,
    overflows: [overflows(380), overflows(1200)],
  });
};
</script>"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    prompted, wrong = make_result(tensor=2), make_result("fail", task="train", step_seconds=0.1, tensor=2)
    prompted.output = {"prompts": [MARKUP], "text": ["</pre></td>" + MARKUP]}
    wrong.reason = wrong.layers[0].name = wrong.checks[0].where = '"></title>' + MARKUP
    others = [make_result(step_seconds=1.0), make_result(task="train", data=2), make_result("error", model=MARKUP)]
    publish(save_all(folder, [prompted, wrong, *others]), folder)
    (folder / "probe.html").write_text(PROBE)
    command = [
        CHROMIUM,
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--allow-file-access-from-files",
        f"--user-data-dir={folder / 'profile'}",
        # Chromium refuses to start as root with its sandbox on.
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
        "--dump-dom",
        (folder / "probe.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=90).stdout
    return json.loads(html.unescape(re.search(r'<pre id="found">(.*?)</pre>', dom, re.DOTALL)[1]))


def test_the_page_opens_with_the_answer(page):
    assert page["sections"] == ["answer", "verdicts", "throughput", "losses", "failures", "jobs"]
    assert page["winners"] == ["tp2", "dp2"]
    assert page["dead_links"] == 0


def test_markup_in_a_prompt_stays_text_and_nothing_is_fetched(page):
    assert MARKUP.replace("\x1b", "\\x1b") in page["texts"]
    assert (page["title"], page["active"]) == ("parallelx report", 0)


def test_the_charts_are_drawn_and_the_page_fits_a_phone(page):
    assert len(page["charts"]) == 4 and min(page["charts"]) > 100
    assert page["layers_over_limit"] == 9
    assert page["overflows"] == [False, False]
