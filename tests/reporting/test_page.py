"""Opens report.html in headless Chromium and looks at what the browser made of it."""

import html
import json
import os
import re
import shlex
import shutil
import subprocess

import pytest

from parallelx.jobs.reporting.baseline import compare_with_baseline
from parallelx.jobs.reporting.compare import publish
from parallelx.jobs.reporting.ranking import group_results
from parallelx.result import PredictedMemory
from tests.reporting.samples import MARKUP, PROFILE, make_result, save_all, tuning_sweep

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
  const boxes = all("text.label").map(label => label.getBoundingClientRect());
  const overlap = (a, b) => a !== b && a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  found.textContent = JSON.stringify({
    title: page.title,
    provenance: page.getElementById("provenance").innerText,
    labels: [boxes.length, boxes.filter(a => boxes.some(b => overlap(a, b))).length],
    slower: all(".slower").map(each => each.innerText),
    baseline: all("#baseline tbody tr").map(row => [...row.cells].map(cell => cell.innerText.trim())),
    predictions: page.getElementById("predictions").innerText,
    leaderboard: all(".headline, .leading td, .command").map(each => each.innerText),
    curves: all("#leaderboards svg").map(chart => chart.querySelectorAll("polyline").length),
    spans: all("#profiles rect").length,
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
    prompted.profile, prompted.environment["date"] = PROFILE, "2026-01-02T03:04:05+00:00"
    crowd = [make_result(model="bert", step_seconds=2 + size / 1000, tensor=size) for size in range(2, 20)]
    dry = make_result("unverified", model="llama", config={"dry_run": True})
    dry.prediction = [PredictedMemory(0, 8, *[2**30] * 7, 5 * 2**30)]
    sweep = tuning_sweep()
    sweep[-1].command.append(f"patch={MARKUP[:-4]}")
    sweep[0].config["patch"] = MARKUP
    results = save_all(folder, [prompted, wrong, *others, *crowd, dry, *sweep])
    changes = compare_with_baseline(group_results(results), [make_result(task="train", tensor=2)], tolerance=0.1)
    publish(results, folder, changes=changes)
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


def test_the_page_opens_with_the_best_setting_and_the_failures_and_says_what_it_was_run_on(page):
    assert page["sections"] == [
        "leaderboards",
        "failures",
        "baseline",
        "answer",
        "verdicts",
        "throughput",
        "profiles",
        "predictions",
        "losses",
        "jobs",
    ]
    assert page["provenance"] == "run 2026-01-02, commit 1a2b3c4, torch 2.13.0"
    assert page["winners"] == ["tp2", "tp2", "dp2"]
    assert page["dead_links"] == 0


def test_a_sweep_has_its_winner_its_command_and_all_curves_on_one_chart(page):
    headline, *row, command = page["leaderboard"]
    assert headline.startswith("Winner, with the lowest evaluation loss: task.lr=0.01 adapter.r=8")
    assert row == ["1", "0.01", "8", "null", "2.0500", "2.0000 to 2.1000", "0,1", "pass", "winner"]
    assert shlex.split(command)[-2:] == ["seed=1", f"patch={MARKUP[:-4]}"]
    assert page["curves"] == [8, 8]


def test_markup_in_a_prompt_stays_text_and_nothing_is_fetched(page):
    assert MARKUP.replace("\x1b", "\\x1b") in page["texts"]
    assert (page["title"], page["active"]) == ("parallelx report", 0)


def test_the_charts_are_drawn_and_the_page_fits_a_phone(page):
    assert len(page["charts"]) == 8 and min(page["charts"]) > 80
    assert page["layers_over_limit"] == 9
    assert page["overflows"] == [False, False]


def test_points_that_lie_on_each_other_have_labels_that_do_not(page):
    assert page["labels"] == [15 + 2 + 1, 0]


def test_a_winner_that_is_slower_than_the_plain_model_says_so(page):
    assert page["slower"] == ["tp2", "This is slower than the unsplit model on one device."]


def test_the_baseline_the_predictions_and_the_timeline_are_shown(page):
    assert ["gpt2 train tp2", "pass", "fail", "500 ms", "-"] in [row[:5] for row in page["baseline"][:2]]
    assert "5 GiB" in page["predictions"]
    assert page["spans"] == 2
